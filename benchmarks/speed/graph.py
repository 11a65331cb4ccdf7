"""kNN graphs, and a whole set's graphs and GCNs."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.benchmarks.fixtures.mixtures import RELEVANT, Mixer, skewed_sizes
from weakshot.benchmarks.harness import ceilings
from weakshot.benchmarks.harness.timing import OURS, Bench, Case, Check, Result, Sides
from weakshot.core.ops.graphs.search import search
from weakshot.core.ops.matmul import linear
from weakshot.core.progress import ignore
from weakshot.core.scoring.relevance import reference
from weakshot.core.scoring.relevance.cpu_kernels import HIDDEN
from weakshot.core.scoring.relevance.scorers import Options
from weakshot.core.settings import RelevanceSettings, SimNoiProSettings
from weakshot.data_pipes.loader.feature_files import FeatureFile
from weakshot.data_pipes.loader.features import UnitRows
from weakshot.data_pipes.threads import prefetch_map
from weakshot.distributed.tasks.graphs import NeighbourFiles, find_neighbours
from weakshot.distributed.tasks.per_class import map_classes
from weakshot.distributed.tasks.relevance import RelevanceTask
from weakshot.distributed.workers.base import IN_PROCESS

K, SHOTS = 50, 5
OPTIONS = Options(RelevanceSettings(rescale=False), SimNoiProSettings(), seed=0)
IMAGENET = (3_740_000, 611, 200_000)
"""The web features of Low-shot ImageNet's novel classes: their number, classes, and the largest."""
Search = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From unit rows to the similarities and the numbers of each one's K nearest others."""


def measure(bench: Bench) -> Iterator[Result]:
    """Time kNN graphs of single classes, and then graphs and scoring over many classes."""
    mixer = Mixer.made_up(bench.size(16, 512, 512))
    searches: dict[str, Search] = {"matmul with topk": _by_topk}
    if not bench.on_gpu and bench.has("faiss", "faiss as the graphs' peer"):
        searches["faiss flat"] = _by_faiss
    for size in bench.size([200], [6000, 50_000], [6000, 50_000]):
        result = bench.time(_knn(bench, mixer, size, searches))
        yield result
    fastest = min(searches, key=lambda name: result["sides"][name]["seconds"])
    sizes = sorted(skewed_sizes(*IMAGENET))
    # The middle class of each equal part, so the sample has the whole set's spread of sizes.
    parts = np.array_split(sizes, bench.size(2, 6, 12))
    sample = [int(part[len(part) // 2]) // bench.size(20, 1, 1) for part in parts]
    classes = _Classes(mixer, sample, bench.scratch / "sample")
    for method in ("gcn", "simnoipro"):
        ours, peer = partial(classes.ours, method), partial(classes.looped, method)
        peer = partial(peer, searches[fastest], bench.device)
        check = Check("The mean difference in relevance", float(abs(ours() - peer()).mean()), 0.02)
        loop = f"a loop over classes, with {fastest}"
        sides: Sides = {OURS: ours, loop: peer, f"{loop} and ÃV once": partial(peer, once=True)}
        yield bench.time(classes.case(bench, f"Graphs and {method}, a sample", check, sides))
    if bench.on_gpu:
        classes = _Classes(mixer, sample if bench.quick else sizes, bench.scratch / "all")
        sides = {OURS: partial(classes.ours, "simnoipro")}
        yield bench.time(classes.case(bench, "Graphs and simnoipro, all classes", check, sides))


def _knn(bench: Bench, mixer: Mixer, size: int, searches: dict[str, Search]) -> Case:
    raw = mixer.rows(0, size, RELEVANT, 0).to(bench.device)
    x = normalize(raw - raw.mean(0), dim=1)
    found, errors = search(x, K), []
    chosen = slice(None, None, size // 100)
    errors.append((x[found.index[chosen]] @ x[chosen, :, None])[..., 0] - found.similarity[chosen])
    errors += [peer(x)[0] - found.similarity for peer in searches.values()]
    return Case(
        f"kNN graph of {size:,}",
        f"D = {mixer.width}, k = {K}",
        Check("The greatest error of a similarity", torch.cat(errors).abs().max().item(), 1e-5),
        {OURS: partial(search, x, K)} | {name: partial(f, x) for name, f in searches.items()},
        ceilings.FLOAT32,
        partial(ceilings.min_seconds, bench, size**2 * mixer.width / 2),
    )


def _by_topk(x: Tensor) -> tuple[Tensor, Tensor]:
    rows = max(1, (1 << (29 if x.is_cuda else 23)) // len(x))
    best = [linear(part, x).topk(K + 1) for part in x.split(max(rows, 256))]
    similarity, index = map(torch.cat, zip(*best, strict=True))
    return similarity[:, 1:], index[:, 1:]


def _by_faiss(x: Tensor) -> tuple[Tensor, Tensor]:
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    similarity, index = faiss.knn(x.numpy(), x.numpy(), K + 1, faiss.METRIC_INNER_PRODUCT)
    return torch.from_numpy(similarity[:, 1:]), torch.from_numpy(index[:, 1:])


class _Classes:
    """Both sides read half-precision features from a file, and return relevance to the host."""

    def __init__(self, mixer: Mixer, sizes: Sequence[int], folder: Path) -> None:
        folder.mkdir()
        self._folder, self._width = folder, mixer.width
        stops = enumerate(zip(sizes, accumulate(sizes), strict=True))
        self._shots = {
            range(stop - size, stop): range(SHOTS * n, SHOTS * (n + 1)) for n, (size, stop) in stops
        }
        self._web = _written(folder / "web.npy", mixer, sizes, RELEVANT)
        self._clean = _written(folder / "clean.npy", mixer, [SHOTS] * len(sizes), 1)

    def ours(self, method: str) -> np.ndarray:
        """As a run's two stages do it, through the stored neighbours."""
        files, classes = NeighbourFiles(self._folder / "neighbours"), [*self._shots]
        find_neighbours(IN_PROCESS, self._web, classes, K, files, ignore)
        task = RelevanceTask(method, OPTIONS, self._web, self._clean, self._shots, files)
        relevance = map_classes(IN_PROCESS, task, classes, ignore)
        shutil.rmtree(self._folder / "neighbours")
        return relevance

    def looped(
        self, method: str, find: Search, device: torch.device, once: bool = False
    ) -> np.ndarray:
        results = []
        for web, clean in self._shots.items():
            v = torch.cat([self._web.read(web, device), self._clean.read(clean, device)])
            affinity = reference.normalised_affinity(*reversed(find(v)))
            results.append(reference.relevance(v, len(web), affinity, method, OPTIONS, once=once))
        return torch.cat(results).cpu().numpy()

    def case(self, bench: Bench, name: str, check: Check, sides: Sides) -> Case:
        sizes = np.array([*map(len, self._shots)], float)
        products = sizes**2 / 2 + sizes * 2 * HIDDEN * OPTIONS.relevance.steps
        size = f"{sizes.sum():,.0f} × {self._width} in {len(sizes)} classes"
        minimum = partial(ceilings.min_seconds, bench, products.sum() * self._width)
        return Case(name, size, check, sides, ceilings.FLOAT32, minimum)


def _written(path: Path, mixer: Mixer, sizes: Sequence[int], relevant: float) -> UnitRows:
    def make(number: int) -> np.ndarray:
        return mixer.rows(number, sizes[number], relevant, int(relevant)).half().numpy()

    header = {"descr": "<f2", "fortran_order": False, "shape": (sum(sizes), mixer.width)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(prefetch_map(make, range(len(sizes)), threads=4, depth=8))  # type: ignore[arg-type]
    return UnitRows(FeatureFile(path), mixer.mean.numpy())
