"""A view of `Membership`: how well the name of its class describes an image.

All values are an image-text model's logits. A name's logit counts as far as it exceeds what
unrelated images get, less a penalty if some other subject describes the image unusually well.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from weakshot.core.ops.matmul import linear
from weakshot.core.ops.tiles import row_tiles
from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.gates import TINY
from weakshot.core.scoring.auto.rows import Rows

OTHER_SUBJECTS = (
    *("a person", "a portrait of a face", "a crowd", "an animal", "a pet", "a bird", "a fish"),
    *("an insect", "a plant", "a flower", "a tree", "a landscape", "the sky", "the sea"),
    *("a street", "a building", "a room", "a shop", "furniture", "a vehicle", "a machine"),
    *("a tool", "an electronic device", "clothing", "jewellery", "cosmetics", "medicine", "a toy"),
    *("a sculpture", "a craft project", "a cooked meal", "baked goods", "a drink", "raw food"),
    *("a bottle or jar", "a packaged product", "a book cover", "a poster", "an advertisement"),
    *("a logo", "text", "a screenshot", "a chart", "a map", "a drawing", "a cartoon"),
    *("a painting", "a pattern", "sport", "a film scene"),
)
"""Broad kinds of picture. None is assumed to be wrong: each is compared with what it usually scores
in the class, so "a cooked meal" counts against an image of ginger, and not against one of pizza."""


class Texts(NamedTuple):
    """Text embeddings, scaled so that their product with a unit image embedding is a logit."""

    names: Tensor
    """[C, E]: each class's name, synonyms and description together."""
    subjects: Tensor
    """[V, E]: OTHER_SUBJECTS."""
    unwanted: Tensor
    """[C, U, E]: what the user says does not count, padded with zeros."""


def check_names(images: Tensor, labels: Tensor, names: Tensor) -> Tensor:
    """Return a mask [C] of the classes whose names pick out their own images.

    A name is compared between the classes' best matches, since most of a class may be wrong.

    Args:
        images: Unit embeddings [n, E] of a sample of the web images.
        labels: Their classes, [n].
        names: `Texts.names`. A class without a name has zeros.
    """
    count = len(names)
    matches = images.new_full((count, count), torch.nan)  # By class, and then by name.
    for label in labels.unique().tolist():
        logits = linear(images[labels == label], names)
        best = min(len(logits), max(3, round(CONSTANTS.best_matches * len(logits))))
        matches[label] = logits.topk(best, 0).values.mean(0)
    mine = matches.diagonal().clone()
    others = matches.fill_diagonal_(torch.nan)
    lead, gap = mine - others.nanmedian(0).values, mine - others.nan_to_num(-torch.inf).amax(0)

    is_named = names.any(1)

    def passes(limits: tuple[float, float]) -> Tensor:
        return is_named & (lead >= limits[0]) & (gap >= limits[1])

    # Meaningless names match a class now and then, so the names must first pass as a whole.
    clear = passes(CONSTANTS.clear_name).sum() / (mine.isfinite() & is_named).sum()
    return passes(CONSTANTS.usable_name) & (clear >= CONSTANTS.min_clear_names)


class NameFits(NamedTuple):
    """How well names describe each row. A fit is NaN where the name is not usable. All are [N]."""

    fit: Tensor
    """To the name of its label."""
    rival: Tensor
    """The other class whose name describes it best."""
    rival_fit: Tensor


def name_fits(
    rows: Rows, labels: Tensor, weights: Tensor, texts: Texts, usable: Tensor
) -> NameFits:
    """Match each row with the names of the classes that are `usable` [C].

    `rows` are unit embeddings, which must not be centred. `weights` [N] says which rows set the
    levels that all are compared with.
    """
    named, other, unwanted = rows.gather(partial(_logits, texts), labels)
    counted = (weights > 0) & usable[labels]
    if not counted.any():
        return NameFits(named * torch.nan, labels, named * torch.nan)
    standard = (named - named[counted].mean()) / named[counted].std(correction=0).clamp_min(TINY)
    core = weights * (2 * standard).sigmoid()
    (sums,) = rows.total(partial(_subject_sums, texts), labels, core)
    usual = (sums[:, :-1] / sums[:, -1:].clamp_min(TINY)).float()
    (excess,) = rows.gather(partial(_excess, texts.subjects, usual), labels)
    level = other[counted].mean() - excess[counted].median()

    def fit(classes: Tensor, named: Tensor, unwanted: Tensor, excess: Tensor) -> Tensor:
        # What the user has ruled out counts wherever it beats the name, however usual it is.
        penalty = excess + CONSTANTS.unwanted_weight * (unwanted - named).relu()
        return torch.where(usable[classes], named - level - penalty, torch.nan)

    (rival,) = rows.gather(partial(_rival, texts.names, usable), labels)
    as_rival, _, unwanted_there = rows.gather(partial(_logits, texts), rival)
    (excess_there,) = rows.gather(partial(_excess, texts.subjects, usual), rival)
    rival_fit = fit(rival, as_rival, unwanted_there, excess_there)
    return NameFits(fit(labels, named, unwanted, excess), rival, rival_fit)


def _rival(names: Tensor, usable: Tensor, images: Tensor, labels: Tensor) -> list[Tensor]:
    names, barred = names.to(images), ~usable.to(images.device)

    def best(tile: slice) -> Tensor:
        logits = linear(images[tile], names).masked_fill_(barred, -torch.inf)
        return logits.scatter_(1, labels[tile, None], -torch.inf).argmax(1)

    return [torch.cat([*map(best, row_tiles(len(images), len(names), images.device))])]


def _logits(texts: Texts, images: Tensor, labels: Tensor) -> list[Tensor]:
    """The logit of each row's name, the mean of the other names', and its best unwanted one."""
    names, unwanted = texts.names.to(images), texts.unwanted.to(images)
    named = (images * names[labels]).sum(1)
    best = torch.full_like(named, -torch.inf)
    for column in unwanted.unbind(1):
        logits = (images * column[labels]).sum(1)
        best = torch.where(column.any(1)[labels], best.maximum(logits), best)
    return [named, (images @ names.sum(0) - named) / (len(names) - 1), best]


def _subject_sums(texts: Texts, images: Tensor, labels: Tensor, weights: Tensor) -> list[Tensor]:
    """Each class's weighted sum of the subjects' logits, then of the weights: [C, V + 1]."""
    terms = pad(linear(images, texts.subjects.to(images)), (0, 1), value=1) * weights[:, None]
    sums = terms.new_zeros(len(texts.names), terms.shape[1], dtype=torch.float64)
    return [sums.index_add_(0, labels, terms.double())]


def _excess(subjects: Tensor, usual: Tensor, images: Tensor, labels: Tensor) -> list[Tensor]:
    return [(linear(images, subjects.to(images)) - usual.to(images)[labels]).logsumexp(1)]
