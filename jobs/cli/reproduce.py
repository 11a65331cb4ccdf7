"""The commands for experiments. Each imports what it needs when it runs."""

from typing import Annotated

import typer

from weakshot.core.errors import UsageError
from weakshot.jobs.cli.run import option, path_of, source_of

_Many = list[str] | None


@app.command()
def reproduce(
    recipes: Annotated[_Many, typer.Argument(metavar="RECIPE...", show_default=False)] = None,
    data: Annotated[str | None, option("DIR", "The papers' data sets, as downloaded.")] = None,
    task: Annotated[str | None, option("DIR", "Or a task: web, test, and base or clean.")] = None,
    out: Annotated[str | None, option("DIR", "Gets a folder for each recipe.")] = None,
    store: Annotated[str | None, option("DIR", "Stages to share. Default: OUT/store.")] = None,
    only: Annotated[_Many, option("ROW", "Run this row. Others keep their last results.")] = None,
    trials: Annotated[int | None, option("N", "Default: 3 for simtrans, 5 for simnoipro.")] = None,
    search: Annotated[int | None, option("N", "Points of α and β to try. Default: 20.")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Shrink the schedule.")] = False,
    defaults: Annotated[
        bool, typer.Option("--defaults", help="Our settings in every row, not the paper's.")
    ] = False,
    backbone: Annotated[str | None, option("NAME_OR_PATH", "Default: the paper's.")] = None,
    image_size: Annotated[int | None, option("PX", "Default: the paper's.")] = None,
    finetune: Annotated[bool | None, typer.Option(help="Default: as in the paper.")] = None,
    epochs: Annotated[int | None, option("N", "The classifier's. Default: the paper's.")] = None,
    settings: Annotated[_Many, option("a.b=VALUE", "One setting, for every row.", "--set")] = None,
    workers: Annotated[int | None, option("N", "Runs at a time. Default: one per GPU.")] = None,
    address: Annotated[str | None, option("RAY", "A cluster that sees the same files.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the runs, with estimated time and disk.")
    ] = False,
) -> None:
    """Make a paper's tables. A RECIPE is a name, a paper or a YAML file; give none for the list."""
    from weakshot.jobs.config.loading import parse_overrides
    from weakshot.jobs.reproduce.recipe import catalogue, find_recipes

    if not recipes:
        typer.echo(catalogue())
        return
    chosen = find_recipes(recipes)
    if (data is None) == (task is None):
        raise UsageError("Give --data DIR with the papers' data sets, or --task DIR with your own.")
    if out is None:
        raise UsageError("--out is missing. Give a folder for the tables.")
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.reproduce.command import reproduce
    from weakshot.jobs.reproduce.plan import Request

    flags = {"backbone": backbone, "image_size": image_size, "finetune": finetune, "epochs": epochs}
    request = Request(
        path_of(task if data is None else data),  # type: ignore[arg-type]
        data is None,
        path_of(out),
        path_of(out) / "store" if store is None else path_of(store),
        {k: v for k, v in flags.items() if v is not None} | parse_overrides(settings or []),
        *(only or [], trials, search, quick, defaults),
    )
    whole = reproduce(chosen, request, workers, address, Display(), typer.echo, dry_run=dry_run)
    raise typer.Exit(int(not whole))


@app.command()
def simulate(
    source: Annotated[list[str], typer.Argument(metavar="SRC", help="Clean images, or an .npz.")],
    out: Annotated[str, option("DIR", "A new folder for the task.")],
    flips: Annotated[float, typer.Option(metavar="P", help="Share of the web images.")] = 0.2,
    outliers: Annotated[float, typer.Option(metavar="P", help="Share of the web images.")] = 0.2,
    groups: Annotated[
        str | None, option("FILE", "A table of class and group. Flips stay in a group.")
    ] = None,
    circular: Annotated[bool, typer.Option("--circular", help="Flip to the next class.")] = False,
    novel: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Web classes. Default: a quarter.")
    ] = None,
    shots: Annotated[int, typer.Option(metavar="K", min=0, help="Clean images a class.")] = 5,
    test_share: Annotated[float, typer.Option(metavar="P", help="Of each web class.")] = 0.2,
    seed: Annotated[int, typer.Option(metavar="N", min=0)] = 0,
) -> None:
    """Plant flips and outliers in a clean set, and write a task with its truth.csv."""
    from weakshot.jobs.output.display import Display
    from weakshot.jobs.tools.simulate import Noise, simulate

    noise = Noise(flips, outliers, circular, novel, shots, test_share, seed)
    file = None if groups is None else path_of(groups)
    typer.echo(simulate(source_of(source), file, noise, path_of(out), Display()))
