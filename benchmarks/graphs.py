"""Graphs and the GCN: speed beside the straightforward way, and a whole run at ImageNet's scale.

python -m weakshot.benchmarks.graphs speed|scale FEATURES.npz
"""

import tempfile
from functools import partial
from pathlib import Path

import faiss
import torch
import typer
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.benchmarks.measure import alternate, print_machine, print_table, watch
from weakshot.benchmarks.mixtures import RELEVANT, Mixer, skewed_sizes
from weakshot.core.graphs.reciprocal import reciprocal_graph, with_clean
from weakshot.core.graphs.search import search
from weakshot.core.relevance import reference
from weakshot.core.relevance.episodes import Episode
from weakshot.core.relevance.scorers import Options, relevance_of
from weakshot.core.settings import RelevanceSettings, SimNoiProSettings
from weakshot.data_pipes.features import UnitRows, open_features
from weakshot.data_pipes.files import read_json
from weakshot.distributed.graph_tasks import NeighbourFiles

K = 50
OPTIONS = Options(RelevanceSettings(rescale=False), SimNoiProSettings(), seed=0)

app = typer.Typer(add_completion=False)


@app.command()
def speed(features: Path, size: int = 6000, rounds: int = 3) -> None:
    """One class through one 5-shot episode, and through 5 trials of k = 1, 2, 5, 10 and 20."""
    mixer = Mixer(features)
    raw = mixer.rows(0, size, RELEVANT, 0)
    web = normalize(raw - raw.mean(0), dim=1)
    trials = [normalize(mixer.rows(0, 20, 1, 1 + trial) - raw.mean(0), dim=1) for trial in range(5)]
    protocols = {
        "1 episode": [trials[0][:5]],
        "25 episodes": [t[:k] for t in trials for k in (1, 2, 5, 10, 20)],
    }
    print_machine()
    found, (similarity, index) = search(web, K), _faiss_search(web)
    same = (found.index[:, :, None] == index[:, None]).any(2).float().mean()
    print(
        f"Against faiss: {same:.5%} of the neighbours are the same, and their similarities ", end=""
    )
    print(f"differ by at most {(found.similarity - similarity).abs().max():.0e}.\n")
    rows = []
    for method in ("gcn", "simnoipro"):
        cases = {
            "ours": partial(_ours, method, web),
            "peer": partial(_straightforward, method, web),
        }
        ours, theirs = (case(protocols["1 episode"])[0] for case in cases.values())
        difference = (ours - theirs).abs().mean()
        assert difference < 0.02, "the two ways disagree"
        for title, shots in protocols.items():
            seconds = alternate(
                {name: partial(case, shots) for name, case in cases.items()}, rounds
            )
            times = [f"{value:.2f} s" for value in seconds.values()]
            rows.append(
                [
                    method,
                    title,
                    *times,
                    f"{seconds['peer'] / seconds['ours']:.1f}×",
                    f"{difference:.0e}",
                ]
            )
    print_table(
        [
            "Loss",
            f"{size:,} × {mixer.width}",
            "weakshot",
            "Per class",
            "Ratio",
            "Mean difference in r",
        ],
        rows,
    )


def _ours(method: str, web: Tensor, shots: list[Tensor]) -> list[Tensor]:
    found = search(web, K)
    episodes = (
        Episode(web, clean, reciprocal_graph(with_clean(web, found, clean))) for clean in shots
    )
    return [relevance_of(method, [episode], OPTIONS)[0] for episode in episodes]


def _straightforward(method: str, web: Tensor, shots: list[Tensor]) -> list[Tensor]:
    results = []
    for clean in shots:
        v = torch.cat([web, clean])
        similarity, index = _faiss_search(v)
        affinity = reference.normalised_affinity(index, similarity)
        results.append(reference.relevance(v, len(web), affinity, method, OPTIONS))
    return results


def _faiss_search(v: Tensor) -> tuple[Tensor, Tensor]:
    flat = faiss.IndexFlatIP(v.shape[1])
    flat.add(v.numpy())
    similarity, index = flat.search(v.numpy(), K + 1)
    return torch.from_numpy(similarity[:, 1:]), torch.from_numpy(index[:, 1:])


@app.command()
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
    mixer, sizes = Mixer(features), skewed_sizes(total, classes, largest)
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


if __name__ == "__main__":
    app()
