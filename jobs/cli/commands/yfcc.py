"""`weakshot yfcc`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import (
    AddressOption,
    Many,
    VerboseOption,
    WorkersOption,
    option,
    path_of,
)
from weakshot.jobs.inputs.path_use import INPUT, OUTPUT, PathUse


def yfcc(
    metadata: Annotated[
        list[str],
        typer.Argument(metavar="METADATA...", help="Its files in order: .bz2, .gz or plain."),
        PathUse(on_workers=True),
    ],
    classes: Annotated[
        str, option("FILE", "A class a line, with any synonyms after commas."), INPUT
    ],
    out: Annotated[str, option("TABLE", "A .parquet or .csv of url, label and more."), OUTPUT],
    lists: Annotated[
        Many,
        option("FILE", "Iscen et al.'s selection, in place of a search.", "--list"),
        PathUse(on_workers=True),
    ] = None,
    images: Annotated[
        str | None, option("DIR", "A copy of the photos. The table then is a SRC."), INPUT
    ] = None,
    workers: WorkersOption = None,
    address: AddressOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Select YFCC100M photos whose title, description or tags name a class."""
    from weakshot.distributed.workers.launch import task_workers
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.yfcc import Request, select_photos

    copy = None if images is None else path_of(images)
    request = Request(
        [*map(path_of, metadata)], path_of(classes), [*map(path_of, lists or [])], copy
    )
    typer.echo(select_photos(request, path_of(out), task_workers(workers, address), Display()))
