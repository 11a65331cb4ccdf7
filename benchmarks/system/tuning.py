"""A search of SimNoiPro's α and β beside one run, both from an empty store."""

from pathlib import Path
from typing import Annotated

import typer

from weakshot.benchmarks.harness.measure import print_machine, watch
from weakshot.benchmarks.harness.tables import print_table


def main(
    task: Path,
    out: Annotated[Path, typer.Option(help="A new folder.")],
    trials: int = 20,
    workers: int = 2,
) -> None:
    """The search scores on held-out shots. The last row runs its best config on the test set."""
    out.mkdir(parents=True)
    given = [f"--{role}={task.resolve() / role}" for role in ("web", "clean", "test")]
    given += ["--backbone=resnet18.a1_in1k", "--image-size=128", "--method=simnoipro"]
    given += [f"--workers={workers}"]
    commands = {
        "run": ["run", *given, "--out=run"],
        "search": ["tune", *given, "--space=simnoipro", f"--trials={trials}", "--out=search"],
        "search/best": ["run", "--config=search/best.yaml"],
    }
    print_machine()
    rows = []
    for name, command in commands.items():
        seconds, store = watch(command, out)[0], out / name.partition("/")[0] / "store"
        made = [len([*store.glob(f"{kind}/*")]) for kind in ("features", "neighbours", "scores")]
        rows.append([name, f"{seconds:.0f} s", *made])
    print_table(["Command", "Time", "Sets embedded", "Graphs", "Scorings"], rows)
