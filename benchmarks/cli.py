"""The bench commands. Each imports what it needs when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Measure weakshot beside its peers.", no_args_is_help=True)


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
    from weakshot.benchmarks.quality import measure

    measure(task, {"backbone": backbone, "image_size": image_size}, seeds, peers, store, json)
