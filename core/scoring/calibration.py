"""Fitting a trained head's temperature and its "none of these", from its own training images.

The head is too sure of the images that it trained on. So it is trained again without each fold of
them, and both fits read the logits that each image gets from the head that has not seen it.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize

from weakshot.core.models.calibration import ABSENT, Calibration
from weakshot.core.models.classifier import ClassifierHead
from weakshot.core.objectives.losses import class_balance
from weakshot.core.rng import generator
from weakshot.core.scoring.auto.rows import deal

MAX_ROWS, MAX_OUTLIERS = 4096, 1024
"""Ample for five parameters, and as exemplars they add only 8 MiB to a model 768 wide."""
MIN_PER_CLASS = 4
"""Exemplars of each class, however many classes there are: an image and its three neighbours."""
FOLDS = 5
"""Each fold's head sees 80% of the images, so it is nearly as good as the real one."""
FOLD_BATCH, STEPS_PER_FOLD_STEP, MAX_FOLD_STEPS = 256, 10, 100
"""A step of a small head is mostly overhead, so the folds take fewer and larger ones."""
FOLD_RATE_SHARE, MAX_FOLD_RATE = 0.5, 0.01
"""Adam gets further on larger batches, so half the real head's sum of rates gives logits like its
own. The cap is what the default training gives, and keeps the folds stable."""
MIN_SAMPLED_SHARE = 0.1
"""A smaller sample of the training set says little about what the real head would do without it."""
TEMPERATURES = (0.1, 10.0)
"""The range that is searched. Only a head that has hardly trained, or has diverged, meets it."""
GRID_POINTS = 13
"""With the noise rate free the loss may have two minima, so a grid finds the lower one first."""
NOISE_RATES = np.append(0, np.geomspace(0.002, 0.9, 40))
"""The shares of random labels that are tried, where no method has corrected the labels. They are
dense near 0, as a good method's weights leave little noise."""
VERIFIED_FOR_HALF = 100
"""This many verified images count as much as all the others, whose labels are less sure."""
GIVEN_SHARE = 0.6
"""How far the log of the temperature goes from the corrected labels' fit to the given labels', if
there are no outliers. It was chosen by the true classes of held-out web images, in eight tasks."""
MAX_OUTLIER_SHARE, OUTLIERS_FOR_HALF = 0.5, 10
"""Outliers stand for junk, and left-out classes for look-alikes. Neither may outweigh the other,
and a handful of outliers gets only a part of its share."""
RIDGE = 0.005
"""On standardised signs. It keeps the probabilities short of 0 and 1 where the sets separate."""
PRIOR = 0.2
"""The share of images that `none_of_these` assumes to be of no class. A run cannot know it, and at
even odds the answer would pass 0.5 for many of the harder images of the known classes."""
CHUNK_ROWS = 512
"""Bounds the cosines with the exemplars that are held at once."""


@dataclass(frozen=True)
class Sample:
    """Some of a head's training images, and some outliers. Every tensor has N rows."""

    features: Tensor
    """[N, D], as the head takes them."""
    labels: Tensor
    """The class that each image trained as."""
    given: Tensor
    """The class that it was filed under."""
    weights: Tensor
    """Its weight in the loss, before any balancing."""
    groups: Tensor
    """A number that only copies of one picture share."""
    verified: Tensor
    """Whether it is a clean image."""
    outliers: Tensor
    """Whether it is of no named class."""
    exemplars: Tensor
    """Whether new images are compared with it, as an image of its class or as an outlier."""
    fitted: Tensor
    """Whether the fits read it. With very many classes, some rows are only exemplars."""
    shares: Tensor
    """The share of its class's training images that is fitted."""


class Refit(NamedTuple):
    """How a head on frozen features was trained, so that the folds can imitate it."""

    steps: int
    lr: float
    balanced: bool
    """Whether every class had the same total weight."""


def fit_calibration(
    head: ClassifierHead,
    sample: Sample,
    refit: Refit | None,
    *,
    noisy: bool,
    other: int | None = None,
    seed: int = 0,
) -> Calibration:
    """Fit the temperature and the model of "none of these", on the CPU.

    Args:
        head: The trained head, without any projection.
        sample: Its training images and the outliers.
        refit: None if the backbone was trained too. It has then seen every fold, so the head's own
            logits are read. They flatter it, so the temperature may only soften them.
        noisy: Whether the unverified labels may still be wrong, as no method has corrected them.
        other: A catch-all class, which counts as none of the classes.
        seed: Fixes the folds' batches.
    """
    centre = sample.features.mean(0) if head.unit is None else head.unit.centre
    calibration = Calibration(
        centre.clone(),
        normalize(sample.features[sample.exemplars] - centre, dim=1).half(),
        sample.labels.masked_fill(sample.outliers, -1)[sample.exemplars],
        torch.arange(head.linear.out_features) != (-1 if other is None else other),
    )
    rows = Sample(**{name: column[sample.fitted] for name, column in vars(sample).items()})
    with torch.no_grad():
        logits = head(rows.features)
    if refit is not None and rows.shares.mean() >= MIN_SAMPLED_SHARE:
        # The more images a head has had beyond the sample, the less it has fitted any one of them.
        logits = logits.lerp(out_of_fold_logits(head, rows, refit, seed), rows.shares[:, None])
    temperature = fit_temperature(logits, rows.labels, rows.weights, rows.verified, noisy=noisy)
    if not noisy:
        # Corrected labels agree with the head too well, and leave out the hardest images. The
        # given ones err the other way: their mistakes are look-alikes, and pass for the head's.
        everyone, nobody = torch.ones_like(rows.weights), torch.zeros_like(rows.verified)
        softer = fit_temperature(logits, rows.given, everyone, nobody, noisy=True)
        # As far as that fit rests on outliers, it describes images that are of no class at all.
        members = 1 - float(rows.outliers.float().mean())
        temperature *= (softer / temperature) ** (GIVEN_SHARE * members)
    calibration.temperature.fill_(temperature if refit else max(1, temperature))
    _fit_none_of_these(calibration, rows, logits, sample.groups[sample.exemplars])
    return calibration


def out_of_fold_logits(head: ClassifierHead, rows: Sample, refit: Refit, seed: int) -> Tensor:
    """Return each row's logits [N, C] from a head like `head` that trained on the other folds.

    A row keeps the logits of `head` if the other folds have no image of its class.
    """
    order = rows.labels.argsort(stable=True)
    folds = torch.empty_like(order)
    folds[order] = torch.from_numpy(deal(rows.groups[order].numpy(), FOLDS))
    with torch.no_grad():
        real = head(rows.features)
    logits = real.clone()
    for fold in range(FOLDS):
        seen = (folds != fold) & (rows.weights > 0)
        held = (folds == fold) & torch.isin(rows.labels, rows.labels[seen])
        if held.any():
            imitation = _imitate(head, rows, seen, refit, generator(seed, "calibration", fold))
            with torch.no_grad():
                found = imitation(rows.features)
            # The temperature is for the real head, so the two must have one scale.
            logits[held] = found[held] * real[seen].std() / found[seen].std().clamp_min(1e-12)
    return logits


def _imitate(
    head: ClassifierHead, rows: Sample, seen: Tensor, refit: Refit, rng: np.random.Generator
) -> ClassifierHead:
    """Train a new head of the same kind on the rows of the mask `seen`, in fewer steps."""
    assert head.unit is not None
    features, labels, weights = rows.features[seen], rows.labels[seen], rows.weights[seen]
    if refit.balanced:
        weights = class_balance(labels, weights).float()
    cosine = head.linear.bias is None
    classes = head.linear.out_features
    new = ClassifierHead(
        head.width, classes, head.unit.centre, cosine=cosine, scale=head.scale, lean=head.lean
    )
    if cosine:
        new.start_from_prototypes([(features, labels, weights)])
    steps = min(MAX_FOLD_STEPS, math.ceil(refit.steps / STEPS_PER_FOLD_STEP))
    peak = min(MAX_FOLD_RATE, FOLD_RATE_SHARE * refit.lr * refit.steps / max(1, steps))
    optimizer = torch.optim.Adam(new.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * step / steps)) / 2
        batch = torch.from_numpy(rng.permutation(len(labels))[:FOLD_BATCH])
        optimizer.zero_grad()
        with torch.enable_grad():
            losses = cross_entropy(new(features[batch]), labels[batch], reduction="none")
            (weights[batch] * losses).mean().backward()
        optimizer.step()
    return new.eval()


def fit_temperature(
    logits: Tensor, labels: Tensor, weights: Tensor, verified: Tensor, *, noisy: bool
) -> float:
    """Return the T under which softmax(logits / T) makes the labels likeliest.

    Args:
        logits: [N, C].
        labels: [N].
        weights: [N], how far each label counts.
        verified: The mask [N] of the labels that are certain. They share a weight of their own.
        noisy: Let a share of the other labels be random, and fit that share too. Otherwise wrong
            labels would pass for the head's mistakes.
    """
    count, classes = int(verified.sum()), logits.shape[1]
    shares = _mixture(weights * verified, weights * ~verified, count / (count + VERIFIED_FOR_HALF))
    rates = torch.tensor(NOISE_RATES if noisy else [0.0])[:, None] * ~verified  # [R, N]
    # Platt's smoothing: N right answers do not prove certainty, which would send T to 0.
    doubt = 1 / (len(labels) + 2)

    def loss(log_temperature: float) -> float:
        logs = (logits.double() / math.exp(log_temperature)).log_softmax(1)
        given = logs.gather(1, labels[:, None])[:, 0]
        mixed = torch.logaddexp(given + (1 - rates).log(), (rates / classes).log())
        return -float((((1 - doubt) * mixed + doubt * logs.mean(1)) @ shares).max())

    grid = np.log(np.geomspace(*TEMPERATURES, GRID_POINTS))
    best = int(np.argmin([loss(point) for point in grid]))
    bounds = grid[np.clip([best - 1, best + 1], 0, GRID_POINTS - 1)]
    return math.exp(minimize_scalar(loss, bounds=bounds, method="bounded").x)


def _mixture(first: Tensor, second: Tensor, share: float) -> Tensor:
    """Mix two sets of weights [N] so that `first` has that share of a total of 1.

    If either is all zeros, the other has the whole.
    """
    mixed = share * normalize(first.double(), 1, 0) + (1 - share) * normalize(second.double(), 1, 0)
    return normalize(mixed, 1, 0)


def _fit_none_of_these(
    calibration: Calibration, rows: Sample, logits: Tensor, exemplar_groups: Tensor
) -> None:
    """Set the weight and bias that tell the classes' images from two kinds of stranger.

    One kind is the outliers. The other is each class's own images with that class's logit struck
    out, as if it had never been trained. So a run that found no outlier still has examples.
    """
    as_is, struck = [], []
    for start in range(0, len(logits), CHUNK_ROWS):
        part = slice(start, start + CHUNK_ROWS)
        cosines = calibration.cosines(rows.features[part])
        cosines.masked_fill_(rows.groups[part, None] == exemplar_groups, ABSENT)
        as_is.append(calibration.signs(cosines, logits[part]))
        without = logits[part].scatter(1, rows.labels[part, None], -torch.inf)
        struck.append(calibration.signs(cosines, without))
    members = rows.weights * (rows.exemplars & ~rows.outliers)
    count, nothing = int(rows.outliers.sum()), torch.zeros_like(members)
    # Striking out the only named class leaves no logit to judge by.
    left_out = members if calibration.named.sum() > 1 else nothing
    strangers = _mixture(
        torch.cat([rows.outliers, nothing]),
        torch.cat([nothing, left_out]),
        MAX_OUTLIER_SHARE * count / (count + OUTLIERS_FOR_HALF),
    )
    known = normalize(torch.cat([members, nothing]).double(), 1, 0)
    used = known + strangers > 0
    signs = torch.cat(as_is + struck)[used].double()
    weight, bias = _logistic(signs.numpy(), strangers[used].numpy(), known[used].numpy())
    calibration.weight.copy_(torch.from_numpy(weight))
    calibration.bias.fill_(bias + math.log(PRIOR / (1 - PRIOR)))


def _logistic(signs: np.ndarray, yes: np.ndarray, no: np.ndarray) -> tuple[np.ndarray, float]:
    """Fit a logistic regression on signs [N, S], whose rows count `yes` [N] and `no` [N] times.

    No weight is negative, so that no quirk of the outliers can turn a sign's meaning round.
    """
    mean, spread = signs.mean(0), signs.std(0).clip(1e-3)
    design = np.column_stack([(signs - mean) / spread, np.ones(len(signs))])
    ridge = np.append(np.full(len(mean), RIDGE), 0)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        odds = design @ values
        fit = yes @ np.logaddexp(0, -odds) + no @ np.logaddexp(0, odds)
        slope = (no * expit(odds) - yes * expit(-odds)) @ design
        return fit + ridge @ values**2, slope + 2 * ridge * values

    bounds = [*[(0, None)] * len(mean), (None, None)]
    values = minimize(loss, np.zeros(len(ridge)), jac=True, bounds=bounds, tol=1e-12).x
    weight = values[:-1] / spread
    return weight, float(values[-1] - weight @ mean)
