"""The bench commands. Each imports what it needs when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer

from weakshot.benchmarks.speed import GROUPS
from weakshot.jobs.cli.run import option, path_of

app = typer.Typer(help="Measure weakshot beside its peers.", no_args_is_help=True)

_SPEED = {
    "pairs": "SimNet's head, its fused kernel and its adversarial step.",
    "graph": "kNN graphs, and the GCN over many classes.",
    "loader": "Decoding and augmenting, of typical photos and of a raw scrape.",
    "train": "SimTrans's classifier step on ResNet-50.",
    "scaling": "That step on several workers against one.",
    "startup": "Printing the help, and repeating a finished run.",
    "all": "Every group above.",
}


def _speed(
    context: typer.Context,
    json: Annotated[str | None, option("FILE", "Gets every figure; local or a URL.")] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=1, help="Turns for each side.")] = 5,
    quick: Annotated[bool, typer.Option("--quick", help="Toy sizes, to see that it runs.")] = False,
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", min=2, help="For scaling. Default: one per GPU, or 2."),
    ] = None,
    address: Annotated[str | None, option("RAY", "Measure on this cluster's workers.")] = None,
) -> None:
    from weakshot.benchmarks.speed.suite import run_groups

    groups = GROUPS if context.command.name == "all" else [str(context.command.name)]
    file = None if json is None else path_of(json)
    run_groups(
        groups, file, typer.echo, rounds=rounds, quick=quick, workers=workers, address=address
    )


for _name, _text in _SPEED.items():
    app.command(_name, help=_text)(_speed)


@app.command()
def quality(
    task: Annotated[Path, typer.Argument(help="Holds web/, test/, truth.csv, and maybe more.")],
    backbone: Annotated[str, typer.Option(metavar="NAME_OR_PATH")] = "resnet18.a1_in1k",
    image_size: Annotated[int, typer.Option(metavar="PX")] = 128,
    seeds: Annotated[int, typer.Option(metavar="N", min=1)] = 3,
    peers: Annotated[bool, typer.Option(help="Run cleanlab, the oracle and the probes.")] = True,
    store: Annotated[Path | None, typer.Option(metavar="DIR", help="Keeps the features.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Gets every figure.")] = None,
) -> None:
    """Compare auto with cleanlab and an oracle, on a task whose wrong labels are known."""
    from weakshot.benchmarks.quality.tasks import measure

    measure(task, {"backbone": backbone, "image_size": image_size}, seeds, peers, store, json)
