"""Faults of the inputs that no single web image's score shows."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import normalize

from weakshot.core.ops.graphs.search import Neighbours
from weakshot.core.ops.matmul import linear
from weakshot.core.scoring.auto.components import Candidates
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.rows import Labelling


def doubtful_shots(candidates: Candidates, data: Labelling) -> Tensor:
    """Return a mask [N] of the shots that more likely show another class than their own.

    The share of such shots and the sharpness are fitted together, on a grid. So where all shots are
    right, those that are merely hard to classify are explained by a low sharpness.
    """
    doubtful = torch.zeros_like(data.shots)
    sharpness = torch.tensor(CONSTANTS.shot_sharpnesses)[:, None, None]
    rate = torch.tensor(CONSTANTS.shot_error_rates)[:, None, None]
    chance = (sharpness * candidates.cosines[data.shots]).softmax(2)[..., 0]  # [sharpness, shots]
    right, wrong = (1 - rate) * chance, rate * (1 - chance) / (data.classes - 1)
    fit = (right + wrong).log().sum(2) - rate[..., 0] / CONSTANTS.expected_shot_errors
    posterior = fit.flatten().softmax(0) @ (wrong / (right + wrong)).flatten(0, 1)
    doubtful[data.shots] = posterior > 0.5
    return doubtful


def cohesion(features: Tensor) -> float:
    """Return how alike the best-matched of one class's images [n, D] are to their nearest tenth.

    The features must not be centred. About the mean of all classes, any images from elsewhere would
    seem alike.
    """
    unit, share = normalize(features), CONSTANTS.best_matches
    cosines = linear(unit, unit).fill_diagonal_(-1)
    nearest = cosines.topk(min(len(unit), max(2, int(share * len(unit))))).values
    return float(nearest.mean(1).quantile(1 - share))


def junk_classes(
    candidates: Candidates, data: Labelling, cohesions: Tensor, misnamed: Tensor
) -> Tensor:
    """Return a mask [C] of the classes whose images have next to nothing in common.

    Even such a class's most typical images are far less like it, or like one another, than other
    classes' are. `cohesions` [C] has each class's `cohesion`. The mask `misnamed` [C] has those
    whose name failed its test while others passed, of which less proof is needed.
    """
    labels, cosines = data.labels[data.noisy], candidates.cosines[data.noisy, 0]
    sizes = labels.bincount(minlength=data.classes)
    judged = sizes >= CONSTANTS.min_diagnosed_rows
    if data.other is not None:
        judged[data.other] = False
    if judged.sum() < 2:
        return torch.zeros_like(judged)
    ordered = cosines[np.lexsort((-cosines, labels))]
    ranks = sizes.cumsum(0) - sizes + (CONSTANTS.best_matches * sizes).long()
    typical = ordered[ranks.clamp_max(len(ordered) - 1)]

    def is_below(values: Tensor, share: float | Tensor) -> Tensor:
        return values < share * values[judged].quantile(0.5, interpolation="higher")

    needed = torch.where(misnamed, CONSTANTS.misnamed_cohesion, CONSTANTS.junk_cohesion)
    return judged & (is_below(typical, CONSTANTS.junk_typicality) | is_below(cohesions, needed))


def twin_classes(candidates: Candidates, data: Labelling) -> list[tuple[int, int]]:
    """Return the pairs of classes that take each other's images about as often as their own."""
    labels, count = data.labels[data.noisy], data.classes
    nearest = candidates.classes.gather(1, candidates.cosines.argmax(1, keepdim=True))[:, 0]
    pairs, counts = (labels * count + nearest[data.noisy]).unique(return_counts=True)
    taken = dict(zip((divmod(p, count) for p in pairs.tolist()), counts.tolist(), strict=True))
    sizes, twins = labels.bincount(minlength=count).tolist(), []
    for a, b in {(min(pair), max(pair)) for pair in taken if pair[0] != pair[1]}:
        crossed = taken.get((a, b), 0) + taken.get((b, a), 0)
        between = crossed + taken.get((a, a), 0) + taken.get((b, b), 0)
        is_judged = min(sizes[a], sizes[b]) >= CONSTANTS.min_diagnosed_rows
        # Most of both folders must go to one of the two, or they are only both noisy.
        is_pair = 2 * between > sizes[a] + sizes[b] and data.other not in (a, b)
        if is_judged and is_pair and crossed >= CONSTANTS.twin_confusion * between:
            twins.append((a, b))
    return sorted(twins)


def confusion(candidates: Candidates, data: Labelling, kept: Tensor) -> float:
    """Return the share of the web rows of the mask `kept` [web] that lie nearer to another class.

    It says how poorly the features tell the classes apart.
    """
    rows = kept & (data.noisy & ~data.is_other)[: data.web]
    return int((candidates.cosines[: data.web][rows].argmax(1) > 0).sum()) / max(1, int(rows.sum()))


def bursts(by_class: Sequence[Tensor]) -> Tensor:
    """Return the first row of each web row's burst, or else itself, given `tight_clusters`.

    A burst is several crops or frames of one picture. They are no copies, but they lie far closer
    together than the class's images usually do, and would vouch for one another. Among
    scattered outliers the right images look just so, which is why a large cluster counts only if
    the other classes have none.
    """
    large = [rows.bincount()[rows] > max(1, CONSTANTS.large_burst * len(rows)) for rows in by_class]
    are_rare = sum(bool(mask.any()) for mask in large) <= CONSTANTS.rare_bursts * len(large)
    leaders, first = [], 0
    for rows, mask in zip(by_class, large, strict=True):
        leaders.append(first + (rows if are_rare else rows.where(~mask, torch.arange(len(rows)))))
        first += len(rows)
    return torch.cat(leaders)


def tight_clusters(neighbours: Neighbours) -> Tensor:
    """For each row [n] of one class, the first row of its tight cluster, or else itself."""
    count = len(neighbours.index)
    if count < CONSTANTS.min_diagnosed_rows:
        return torch.arange(count)
    distances = 1 - neighbours.similarity.float()
    # The upper quartile, since a burst may be half of a class.
    usual = distances[:, 0].quantile(0.75)
    close = (distances < CONSTANTS.burst_distance * usual) & (neighbours.index >= 0)
    edges = (close.nonzero()[:, 0].numpy(), neighbours.index[close].numpy())
    graph = coo_matrix((np.ones(len(edges[0]), bool), edges), (count, count))
    parts = connected_components(graph, directed=False)[1]
    _, firsts, sizes = np.unique(parts, return_index=True, return_counts=True)
    # The dense middle of a class is as tight, but its other images lie just around it.
    is_outside = torch.from_numpy(parts[neighbours.index.numpy()] != parts[:, None])
    near = (is_outside & (distances < CONSTANTS.burst_clearing * usual)).sum(1).numpy()
    is_clear = np.bincount(parts, near) < CONSTANTS.burst_stragglers * sizes
    is_burst = (sizes >= CONSTANTS.min_burst) & (sizes <= count // 2) & is_clear
    return torch.from_numpy(np.where(is_burst[parts], firsts[parts], np.arange(count)))
