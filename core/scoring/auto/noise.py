"""How labels go wrong, fitted by how well it predicts the labels of rows that it has not seen.

P(label | x) = Σ_z P(z | x) P(label | z), where z is a class or the background. The rate of flips is
how often rows that clearly belong to a class still carry another label.
"""

from collections.abc import Callable, Iterable
from copy import copy
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.auto.components import NEVER, Candidates, Priors
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import Labelling


class Posterior(NamedTuple):
    """The probabilities of what each row truly shows. The rest, up to 1, is the background."""

    meant: Tensor
    """[n, T]: each candidate class in its intended meaning. Column 0 is the given label."""
    unmeant: Tensor
    """[n, T], another meaning of a candidate's name."""
    stray: Tensor
    """[n], some other class."""

    @property
    def background(self) -> Tensor:
        """[n]: the probability that the row is of no class."""
        return (1 - self.meant.sum(1) - self.unmeant.sum(1) - self.stray).clamp_min(0)


def minimise(loss: Callable[[], Tensor], parameters: Iterable[Tensor], steps: int) -> None:
    """Take up to `steps` steps of L-BFGS on `loss`, changing `parameters` in place."""
    optimizer = torch.optim.LBFGS(
        parameters, max_iter=steps, history_size=steps, line_search_fn="strong_wolfe"
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


class NoiseModel:
    """The flip and outlier rates, and the calibration of the cosines, fitted together.

    `Constants.priors` names the parameters. Each class has fitted rates of flipping to a few
    labels, its destinations, and flips to any other label in proportion to that label's size.
    """

    def __init__(
        self, data: Labelling, means: Tensor, candidates: Candidates, clusters: int
    ) -> None:
        """Start every parameter at its prior mean.

        The class means [C, P] and `candidates` serve only to choose each class's destinations.
        `clusters` is the number of background components.
        """
        count = data.classes
        self._other = torch.arange(count) == (-1 if data.other is None else data.other)
        sizes = data.by_class(data.noisy.double()) + 0.5
        self._sizes = sizes / sizes.sum()
        self._near, self._likeness = _destinations(data, normalize(means, dim=1), candidates)
        shapes: dict[str, tuple[int, ...]] = {"pair": self._near.shape, "cluster": (clusters,)}
        shapes |= dict.fromkeys(("class_flips", "bias", "outlier_label"), (count,))
        self._values: dict[str, Tensor] = {
            name: nn.Parameter(torch.full(shapes.get(name, ()), mean, dtype=torch.float64))
            for name, (mean, _) in CONSTANTS.priors.items()
        }

    def to(self, device: torch.device) -> "NoiseModel":
        """Return a copy on `device`, which gives posteriors but cannot be fitted further."""
        moved = copy(self)
        for name in ("_other", "_sizes", "_near", "_likeness"):
            setattr(moved, name, getattr(self, name).to(device))
        moved._values = {name: value.detach().to(device) for name, value in self._values.items()}
        return moved

    @property
    def sharpness(self) -> float:
        """The logits that a unit of cosine is worth."""
        return self._values["log_sharpness"].exp().item()

    def fit(self, data: Labelling, candidates: Candidates, priors: Priors, rows: Tensor) -> None:
        """Maximise the posterior of the parameters, going on from the last fit.

        It predicts the labels of the web rows whose indices are in `rows`, and those of the shots.
        """
        usual, web, shots = _usual(candidates), candidates.rows(rows), candidates.rows(data.shots)
        positions, equal = self._to_labels(web), (NEVER * self._other.double()).log_softmax(0)

        costs = CONSTANTS.outlier_cost / (data.classes - 1) ** 2 * (data.other is None)

        def loss() -> Tensor:
            joint = torch.mul(*self._factors(web, positions, priors, usual))
            chances = joint.sum(1) + 1e-12
            total = (costs * joint[:, -1] / chances - chances.log()).sum()
            # Shots were drawn by class, so the web's shares do not apply to them.
            of_shots = self._class_logits(shots, equal).softmax(1)[:, 0]
            total -= (of_shots + CONSTANTS.expected_shot_errors / data.classes).log().sum()
            for name, (mean, deviation) in CONSTANTS.priors.items():
                total += ((self._values[name] - mean) / deviation).square().sum() / 2
            return total / max(1, len(rows)) ** 0.5

        minimise(loss, self._values.values(), CONSTANTS.noise_steps)

    @torch.no_grad()
    def posterior(self, candidates: Candidates, priors: Priors) -> Posterior:
        """Return P(z | x, label) for every row.

        `unmeant` is all zeros, since labels cannot tell the meanings of a name apart.
        """
        usual, parts = _usual(candidates), []
        guessed = min(CONSTANTS.max_guessed, CONSTANTS.guesses * self._mutual_flips())
        for rows in row_tiles(len(candidates.rest), 64):
            tile_rows = candidates.rows(rows)
            truth, given = self._factors(tile_rows, self._to_labels(tile_rows), priors, usual)
            joint = truth * given
            # Someone who guesses from the picture gives the label as often as it is right.
            guesses = guessed * truth[:, :1] * truth[:, :-1]
            joint[:, :-1] = (1 - guessed) * joint[:, :-1] + guesses
            parts.append(normalize(joint, p=1, dim=1, eps=1e-300).float())
        joint = torch.cat(parts)
        return Posterior(joint[:, :-2], torch.zeros_like(joint[:, :-2]), joint[:, -2])

    def _class_logits(self, candidates: Candidates, shares: Tensor) -> Tensor:
        """Return logits [n, T + 1]: of each candidate, and then of all other classes together."""
        sharpness, bias = self._values["log_sharpness"].exp(), self._values["bias"]
        # The label is always a candidate, so a bias that they all shared would give it away.
        offsets = bias - bias @ shares.exp().double() + shares
        rest = candidates.rest.double() @ sharpness ** torch.arange(3)
        logits = sharpness * candidates.cosines.double() + _at(offsets, candidates.classes)
        return torch.cat([logits, rest[:, None]], 1)

    def _flips(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each class's rate [C], its destinations' pulls [C, K], and what scales those [C]."""
        v, near = self._values, self._sizes[self._near]
        rates = CONSTANTS.max_flipped * (v["flips"] + v["class_flips"]).sigmoid()
        pulls = (v["pair"] + v["look_alike"] * self._likeness).exp()
        unlisted = (1 - self._sizes - near.sum(1)).clamp_min(0)
        return rates, pulls, rates / ((near * pulls).sum(1) + unlisted)

    def _mutual_flips(self) -> float:
        """The share of rows that pairs of classes trade both ways, beyond chance."""
        rates, pulls, scales = self._flips()
        excess = (pulls * scales[:, None] - (rates / (1 - self._sizes))[:, None]).relu()
        flows = excess * self._sizes[:, None] * self._sizes[self._near]
        back = self._positions(self._near, torch.arange(len(flows))[:, None])
        return float((flows * _at(pad(flows, (0, 1)).flatten(), back)).sqrt().sum())

    def _factors(
        self, candidates: Candidates, positions: Tensor, priors: Priors, usual: float
    ) -> tuple[Tensor, Tensor]:
        """P(z | x) and P(label | z), for z among [candidates; other classes; background]."""
        v, labels = self._values, candidates.classes[:, :1]
        sharpness = v["log_sharpness"].exp()
        clusters = sharpness * candidates.cluster_cosines.double() + v["background"]
        clusters = clusters + _at(v["cluster"] + priors.clusters, candidates.clusters)
        far = sharpness * usual - CONSTANTS.far + v["far"]
        background = torch.logaddexp(clusters.logsumexp(1, keepdim=True), far)
        truth = torch.cat([self._class_logits(candidates, priors.classes), background], 1)

        rates, pulls, scales = self._flips()
        flips = pad(pulls, (0, 1), value=1) * scales[:, None]
        flips = _at(flips.flatten(), positions)
        strays = self._from_the_rest(candidates.classes, flips, pulls, scales)
        outliers = self._sizes.log() + v["outlier_label"] + v["catch_all"] * self._other
        given = [
            1 - _at(rates, labels),
            flips * self._sizes[labels],
            (strays * self._sizes[labels]).clamp(0, CONSTANTS.max_flipped),
            _at(outliers.softmax(0), labels),
        ]
        return truth.softmax(1), torch.cat(given, 1)

    def _from_the_rest(
        self, classes: Tensor, flips: Tensor, pulls: Tensor, scales: Tensor
    ) -> Tensor:
        """[n, 1]: the mean flip to the label of the classes that are no candidates, by their size.

        `flips` [n, T - 1] are those of the candidates.
        """
        spread, sizes = self._sizes * scales, self._sizes[classes]
        listed = (spread[:, None] * (pulls - 1)).flatten()
        inflows = (spread.sum() - spread).index_add(0, self._near.flatten(), listed)
        rest = _at(inflows, classes[:, 0]) - (sizes[:, 1:] * flips).sum(1)
        return (rest / (1 - sizes.sum(1)).clamp_min(1e-9))[:, None]

    def _to_labels(self, candidates: Candidates) -> Tensor:
        """[n, T - 1]: the `_positions` of each candidate's flip to the row's label."""
        return self._positions(candidates.classes[:, 1:].long(), candidates.classes[:, :1])

    def _positions(self, sources: Tensor, labels: Tensor) -> Tensor:
        """Return the flat index of each flip (source, label) in a table [C, destinations + 1].

        The last column stands for every label that is not among the source's destinations.
        """
        count, width = self._near.shape
        keys = (torch.arange(count)[:, None] * count + self._near).flatten()
        wanted = sources * count + labels
        at = torch.searchsorted(keys, wanted).clamp_max(len(keys) - 1)
        return sources * (width + 1) + torch.where(keys[at] == wanted, at % width, width)


def _destinations(data: Labelling, means: Tensor, candidates: Candidates) -> tuple[Tensor, Tensor]:
    """Choose the K labels that each class most likely flips to.

    They are those that the rows nearest to the class most often carry, with ties broken by the
    cosine between the classes. Returns the labels [C, K], sorted, and those cosines [C, K].
    """
    best = candidates.classes.gather(1, candidates.cosines.argmax(1, keepdim=True))[:, 0].long()
    near, likeness, numbers = [], [], torch.arange(data.classes)
    for tile in row_tiles(data.classes, data.classes):
        sources, cosines = numbers[tile], means[tile] @ means.T
        seen = data.noisy & (best >= sources[0]) & (best <= sources[-1])
        pairs = (best[seen] - sources[0]) * data.classes + data.labels[seen]
        counts = torch.bincount(pairs, minlength=cosines.numel()).view_as(cosines)
        ranks = (counts + cosines).scatter_(1, sources[:, None], -torch.inf)
        near.append(ranks.topk(min(CONSTANTS.destinations, data.classes - 1)).indices.sort().values)
        likeness.append(cosines.gather(1, near[-1]))
    return torch.cat(near), torch.cat(likeness).double()


def _usual(candidates: Candidates) -> float:
    """Return the median cosine between a row and its best class."""
    return candidates.cosines.amax(1).median().item()


def _at(values: Tensor, index: Tensor) -> Tensor:
    """values[index], whose own backward pass is far slower on a CPU."""
    return values.index_select(0, index.flatten()).view(index.shape)
