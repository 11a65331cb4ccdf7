"""`weakshot review`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import VerboseOption, path_of


def review(
    run: Annotated[str, typer.Argument(metavar="RUN")],
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="On 127.0.0.1; 0 takes a free one.")
    ] = 0,
    verbose: VerboseOption = False,
) -> None:
    """Review a run's images in a browser. Verdicts are saved in RUN as you give them."""
    from weakshot.jobs.review.server import serve

    serve(path_of(run), port, typer.echo)
