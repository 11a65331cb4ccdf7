"""A whole run on made-up features, at ImageNet's scale."""

import tempfile
from pathlib import Path

import torch

from weakshot.benchmarks.fixtures.mixtures import RELEVANT, Mixer, skewed_sizes
from weakshot.benchmarks.harness.measure import print_machine, watch
from weakshot.benchmarks.harness.tables import print_table
from weakshot.data_pipes.loader.features import UnitRows, open_features
from weakshot.data_pipes.storage.files import read_json
from weakshot.distributed.tasks.graphs import NeighbourFiles

K = 50


def scale(
    features: Path,
    total: int = 3_740_000,
    classes: int = 611,
    largest: int = 200_000,
    workers: int = 2,
    method: str = "simnoipro",
    estimate: bool = False,
) -> None:
    """Time `weakshot run` on made-up features, from .npz files to the report."""
    mixer, sizes = Mixer.read(features), skewed_sizes(total, classes, largest)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        mixer.write(folder / "web.npz", sizes, RELEVANT, 0)
        mixer.write(folder / "clean.npz", [5] * classes, 1, 1)
        options = ["--web=web.npz", "--clean=clean.npz", "--out=run", f"--workers={workers}"]
        options += [f"--method={method}", f"--set=report.estimate={estimate}"]
        seconds, peak = watch(["run", *options], folder)
        stages = read_json(folder / "run" / "metrics.json", 1)["stages"]
        recall = _recall(folder / "run" / "store", total)
    shown = ("read web", "find duplicates", "find neighbours", "score", "train classifier")
    print_machine()
    print_table(
        ["Features", "Classes", "Largest", *shown, "In all", "Peak memory", "Recall@50"],
        [
            [f"{total:,}", classes, f"{largest:,}"]
            + [f"{stages[name]['seconds']:.0f} s" for name in shown]
            + [f"{seconds:.0f} s", f"{peak / 2**30:.1f} GiB", f"{recall:.4f}"]
        ],
    )


def _recall(store: Path, total: int) -> float:
    """Of the stored lists of 500 rows of the largest class, against a float64 search."""
    web = next(s for s in map(open_features, (store / "npz").iterdir()) if len(s) == total)
    rows, cpu = max(web.class_rows(), key=len), torch.device("cpu")
    v = UnitRows(web.file, web.mean).read(rows, cpu).double()
    chosen = torch.linspace(0, len(v) - 1, 500).long()
    exact = (v[chosen] @ v.T).scatter_(1, chosen[:, None], -torch.inf).topk(K).indices
    stored = NeighbourFiles(next((store / "neighbours").iterdir())).read(rows, cpu).index[chosen]
    return (exact[:, :, None] == stored[:, None]).any(2).float().mean().item()
