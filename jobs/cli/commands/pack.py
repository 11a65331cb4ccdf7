"""`weakshot pack`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import (
    IMAGES_HELP,
    AddressOption,
    DryRunOption,
    VerboseOption,
    WorkersOption,
    option,
    path_of,
    source_of,
)
from weakshot.jobs.inputs.path_use import OUTPUT, SOURCE


def pack(
    source: Annotated[
        list[str], typer.Argument(metavar="SRC", help=IMAGES_HELP), SOURCE._replace(on_workers=True)
    ],
    out: Annotated[str, option("DIR", "A new folder for the shards."), OUTPUT],
    short_side: Annotated[int, typer.Option(metavar="PX", help="The cap; 0 for none.")] = 256,
    quality: Annotated[int, typer.Option(metavar="N", help="JPEG quality, 1 to 100.")] = 90,
    workers: WorkersOption = None,
    address: AddressOption = None,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
) -> None:
    """Pack images into WebDataset shards with a Parquet manifest. Run it again to resume."""
    from weakshot.data_pipes.packing.pack import ImageFormat
    from weakshot.distributed.workers.launch import task_workers
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.pack import pack_source

    form, pool = ImageFormat(short_side, quality), task_workers(workers, address)
    typer.echo(pack_source(source_of(source), path_of(out), form, pool, Display(), dry_run=dry_run))
