"""`weakshot demo`."""

from pathlib import Path
from typing import Annotated

import typer

from weakshot.jobs.cli.options import VerboseOption
from weakshot.jobs.inputs.path_use import OUTPUT


def demo(
    out: Annotated[str, typer.Option(metavar="DIR"), OUTPUT] = "runs/demo",
    verbose: VerboseOption = False,
) -> None:
    """Run the default method on handwritten digits with planted noise."""
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.demo import run_demo

    typer.echo(run_demo(Path(out).expanduser().resolve(), Display()))
