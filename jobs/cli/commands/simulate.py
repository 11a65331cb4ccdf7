"""`weakshot simulate`."""

from typing import Annotated

import typer

from weakshot.jobs.cli.options import VerboseOption, option, path_of, source_of
from weakshot.jobs.inputs.path_use import INPUT, OUTPUT, SOURCE


def simulate(
    source: Annotated[
        list[str], typer.Argument(metavar="SRC", help="Clean images, or an .npz."), SOURCE
    ],
    out: Annotated[str, option("DIR", "A new folder for the task."), OUTPUT],
    flips: Annotated[float, typer.Option(metavar="P", help="Share of the web images.")] = 0.2,
    outliers: Annotated[float, typer.Option(metavar="P", help="Share of the web images.")] = 0.2,
    groups: Annotated[
        str | None, option("FILE", "A table of class and group. Flips stay in a group."), INPUT
    ] = None,
    circular: Annotated[bool, typer.Option("--circular", help="Flip to the next class.")] = False,
    novel: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Web classes. Default: a quarter.")
    ] = None,
    shots: Annotated[int, typer.Option(metavar="K", min=0, help="Clean images a class.")] = 5,
    test_share: Annotated[float, typer.Option(metavar="P", help="Of each web class.")] = 0.2,
    seed: Annotated[int, typer.Option(metavar="N", min=0)] = 0,
    verbose: VerboseOption = False,
) -> None:
    """Plant flips and outliers in a clean set, and write a task with its truth.csv."""
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.simulate import Noise, simulate

    noise = Noise(flips, outliers, circular, novel, shots, test_share, seed)
    file = None if groups is None else path_of(groups)
    typer.echo(simulate(source_of(source), file, noise, path_of(out), Display()))
