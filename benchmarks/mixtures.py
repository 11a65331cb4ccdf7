"""Any number of realistic features, made by mixing and perturbing real ones."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

CHUNK = 16_384
RELEVANT = 0.3


class Mixer:
    """A made-up class lies between two real features. Most of its web rows are irrelevant."""

    def __init__(self, real: Tensor) -> None:
        self._real, self._spread = real, real.std(0)
        self.mean, self.width = real.mean(0), real.shape[1]

    @classmethod
    def read(cls, npz: Path) -> "Mixer":
        with np.load(npz) as archive:
            return cls(torch.from_numpy(archive["features"]).float())

    @classmethod
    def made_up(cls, width: int) -> "Mixer":
        """With no real ones: variances fall as 1 / rank, as those of a backbone's features do."""
        draws = torch.randn(10_000, width, generator=torch.Generator().manual_seed(0))
        return cls(draws * torch.arange(1, width + 1).rsqrt())

    def rows(self, number: int, count: int, relevant: float, seed: int) -> Tensor:
        draws = torch.Generator().manual_seed(number)
        theme = self._real[torch.randint(len(self._real), (2,), generator=draws)].mean(0)
        draws.manual_seed(hash((number, seed)) % 2**63)
        first, second = self._real[torch.randint(len(self._real), (2, count), generator=draws)]
        second[torch.rand(count, generator=draws) < relevant] = theme
        mixed = first.lerp_(second, 0.4 + 0.4 * torch.rand(count, 1, generator=draws))
        return mixed.addcmul_(torch.randn(mixed.shape, generator=draws), self._spread, value=0.2)

    def write(self, path: Path, sizes: Sequence[int], relevant: float, seed: int) -> None:
        """Stream an .npz with classes of these sizes."""
        header = {"descr": "<f2", "fortran_order": False, "shape": (sum(sizes), self.width)}
        with zipfile.ZipFile(path, "w") as archive:
            with archive.open("features.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for chunk in self._chunks(sizes, relevant, seed):
                    member.write(chunk.half().numpy().tobytes())
            with archive.open("labels.npy", "w") as member:
                np.save(member, np.repeat(np.arange(len(sizes), dtype=np.int32), sizes))

    def _chunks(self, sizes: Sequence[int], relevant: float, seed: int) -> Iterator[Tensor]:
        for number, size in enumerate(sizes):
            for start in range(0, size, CHUNK):
                yield self.rows(number, min(CHUNK, size - start), relevant, hash((seed, start)))


def skewed_sizes(total: int, classes: int, largest: int) -> list[int]:
    """One class of `largest` rows. The others are log-normal with σ = 1, and make up the total."""
    shares = torch.special.ndtri((torch.arange(classes - 1).double() + 0.5) / (classes - 1)).exp()
    bounds = (shares.cumsum(0) / shares.sum() * (total - largest)).round().long()
    return [largest, *bounds.diff(prepend=bounds.new_zeros(1)).tolist()]
