"""`weakshot predict`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import (
    AddressOption,
    VerboseOption,
    WorkersOption,
    option,
    path_of,
    source_of,
)
from weakshot.jobs.inputs.path_use import INPUT, OUTPUT, SOURCE


def predict(
    model: Annotated[str, typer.Argument(metavar="RUN/model"), INPUT._replace(on_workers=True)],
    source: Annotated[
        list[str],
        typer.Argument(metavar="SRC", help="Any source of a run, or one image."),
        SOURCE._replace(on_workers=True),
    ],
    out: Annotated[
        str, option("FILE.csv", "Gets source, label, probability and none_of_these."), OUTPUT
    ],
    top_k: Annotated[int, typer.Option(metavar="K", help="Labels to give for an image.")] = 1,
    threshold: Annotated[
        float, typer.Option(metavar="P", help="Below this probability, the label is `unknown`.")
    ] = 0,
    none_above: Annotated[
        float,
        typer.Option(metavar="P", help="Above this none_of_these, the label is `none of these`."),
    ] = 1,
    workers: WorkersOption = None,
    address: AddressOption = None,
    verbose: VerboseOption = False,
) -> None:
    """Label images with a trained model."""
    from weakshot.jobs.inference.predict import predict
    from weakshot.jobs.output.display import Display

    where = (path_of(model), source_of(source), path_of(out))
    typer.echo(
        predict(
            *where,
            Display(),
            workers=workers,
            address=address,
            top_k=top_k,
            threshold=threshold,
            none_above=none_above,
        )
    )
