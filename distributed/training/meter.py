"""What the training loop logs. It stays on the device until it is read."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from weakshot.core.errors import UsageError
from weakshot.core.objectives.base import Batch
from weakshot.core.world import World


class Diverged(UsageError):
    """`step` counts from 0."""

    def __init__(self, step: int, term: str, value: float) -> None:
        super().__init__(step, term, value)
        self.step, self.term, self.value = step, term, value

    def __str__(self) -> str:
        return f"Training diverged: the {self.term} loss was {self.value} at step {self.step + 1}."


class Meter:
    """The steps from `first` on."""

    def __init__(self, first: int) -> None:
        self.first, self.waited = first, 0.0
        self._terms: dict[str, list[Tensor]] = defaultdict(list)
        self._rows: dict[int, list[Tensor]] = defaultdict(list)
        self._began = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    def add_batches(self, batches: Iterable[Batch]) -> None:
        for number, batch in enumerate(batches):
            self._rows[number].append(batch.rows)

    def add_terms(self, terms: Mapping[str, Tensor]) -> None:
        for name, value in terms.items():
            self._terms[name].append(value.detach().float())

    def read(self, world: World, images: int) -> dict[str, float]:
        """Means over those steps, which took `images`. Every rank must call this."""
        names = list(self._terms)
        values = world.sum(torch.stack([torch.stack(self._terms[n]) for n in names], 1)).cpu()
        for step, term in (~values.isfinite()).nonzero()[:1].tolist():
            raise Diverged(self.first + step, names[term], values[step, term].item())
        means, seconds = values.mean(0).tolist(), self.seconds
        return {f"loss/{name}": mean for name, mean in zip(names, means, strict=True)} | {
            "images_per_second": images / seconds,
            "data_wait_percent": 100 * self.waited / seconds,
        }

    def seen(self, before: int) -> int:
        """Add to a sum of hashes, which changes if any sample comes more or less often."""
        rows = [torch.cat(row) + (number << 40) for number, row in self._rows.items()]
        mixed = (torch.cat(rows) + 1) * 0x2545F4914F6CDD1D
        return (before + int(((mixed ^ (mixed >> 29)) * 0x369DEA0F31A53F85).sum())) % 2**64
