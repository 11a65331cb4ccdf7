"""`auto` on noise of many kinds and amounts, planted in any clean set of features.

The defaults of `auto` are chosen on this. A third of the set's classes are the web's, and the
rest are where outliers come from.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from sklearn.preprocessing import normalize

from weakshot.benchmarks.harness import detection
from weakshot.benchmarks.harness.measure import print_machine
from weakshot.benchmarks.harness.tables import print_table
from weakshot.core.rng import generator
from weakshot.jobs.cli.options import Many, option
from weakshot.jobs.config import Config
from weakshot.jobs.methods.auto import AUTO, score
from weakshot.jobs.run.arrays import score_arrays

SHOTS, LOOK_ALIKES = 5, 3


class Noise(NamedTuple):
    flips: float = 0
    """The share of right images that move to another class."""
    outliers: float = 0
    """The share of a class's pool that is of no web class."""
    kind: str = "random"
    """Or `look-alike`; `meaning`, where one foreign class gives half of a pool's outliers; or
    `guess`, where the images that flip, and their new labels, follow what each one resembles."""


KINDS = {
    "none": Noise(),
    "10% random flips": Noise(0.1),
    "40% random flips": Noise(0.4),
    "25% look-alike flips": Noise(0.25, 0, "look-alike"),
    "25% guesses from the picture": Noise(0.25, 0, "guess"),
    "25% random outliers": Noise(0, 0.25),
    "60% random outliers": Noise(0, 0.6),
    "25% look-alike flips and outliers": Noise(0.25, 0.25, "look-alike"),
    "60% outliers with another meaning": Noise(0, 0.6, "meaning"),
}


class Planted(NamedTuple):
    """Rows of the clean set."""

    web: np.ndarray
    given: np.ndarray
    shots: np.ndarray


def plant(features: np.ndarray, true: np.ndarray, noise: Noise, seed: int) -> Planted:
    """`true` numbers the classes from 0. Rates vary by class, from 0.6 to 1.4 times."""
    rng, unit = generator(seed, "planted"), normalize(features - features.mean(0))
    order = rng.permutation(true.max() + 1)
    means = normalize([unit[true == number].mean(0) for number in range(len(order))])
    classes, foreign = np.split(order, [max(2, len(order) // 3)])
    free, web, given, shots = np.isin(true, foreign), [], [], []
    for at, number in enumerate(classes):
        members, others = rng.permutation(np.flatnonzero(true == number)), np.delete(classes, at)
        shots.append(members[:SHOTS])
        members, pull = members[SHOTS:], rng.gumbel(size=len(true))
        wanted = int(len(members) * noise.outliers / (1 - noise.outliers) * rng.uniform(0.6, 1.4))
        if noise.kind == "look-alike":
            others = others[np.argsort(-means[others] @ means[number])[:LOOK_ALIKES]]
            pull += 10 * unit @ means[number]
        elif noise.kind == "meaning":
            pull[np.flatnonzero(true == foreign[at % len(foreign)])[: wanted // 2]] += 100
        outliers = np.flatnonzero(free)[np.argsort(-pull[free])[:wanted]]
        free[outliers] = False
        flipped = rng.random(len(members)) < noise.flips * rng.uniform(0.6, 1.4)
        rivals = rng.choice(others, len(members))
        if noise.kind == "guess":
            seen = 10 * unit[members] @ (means[others] - means[number]).T
            seen += rng.gumbel(size=seen.shape) + 2 * rng.gumbel(size=(len(members), 1))
            rivals = others[seen.argmax(1)]
            flipped = (-seen.max(1)).argsort().argsort() < flipped.sum()
        web += [members, outliers]
        given += [np.where(flipped, rivals, number), np.full(len(outliers), number)]
    return Planted(np.concatenate(web), np.concatenate(given).astype(int), np.concatenate(shots))


def main(
    clean: Path,
    seeds: int = 3,
    shots: bool = True,
    without: Annotated[
        Many, option("EVIDENCE", "probe, anchors, other-meanings or look-alikes.")
    ] = None,
) -> None:
    """Print `auto`'s figures for each kind of noise, planted in the .npz file `clean`."""
    method = replace(AUTO, score=partial(score, without=without or ()))
    with np.load(clean) as archive:
        features = archive["features"].astype(np.float32)
        true = np.unique(archive["labels"], return_inverse=True)[1]

    def trial(noise: Noise, seed: int) -> dict[str, float]:
        web, given, rows = plant(features, true, noise, seed)
        arrays = {"web": (features[web], given)}
        arrays |= {"clean": (features[rows], true[rows])} if shots else {}
        return detection.of_scores(score_arrays(Config(), arrays, method), given != true[web])

    print_machine()
    rows = (
        [name, *detection.cells([trial(noise, seed) for seed in range(seeds)])[1:]]
        for name, noise in KINDS.items()
    )
    print_table(["Noise", *detection.header()[1:]], rows)
