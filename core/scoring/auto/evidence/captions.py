"""The words of the images' captions, such as "recipe" or "earrings".

No word is assumed to be good or bad. A logistic model learns, from the images that the other
evidence finds right and wrong, which words go with which. It is fitted out of fold, so captions
that say nothing change nothing.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_matrix, vstack
from sklearn.feature_extraction import FeatureHasher
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from weakshot.core.scoring.auto.constants import CONSTANTS
from weakshot.core.scoring.auto.evidence.base import Evidence, Round
from weakshot.core.scoring.auto.noise import Posterior
from weakshot.core.scoring.auto.rows import FOLDS, deal

_COLUMNS = 1 << 16
"""Words are hashed into this many columns, so that no vocabulary grows with the data."""


def caption_words(
    captions: Sequence[str], labels: Sequence[int], names: Sequence[Sequence[str]]
) -> csr_matrix:
    """Return a sparse matrix [N, columns] of the words in each caption.

    `names` has each class's names. Their words become one token in that class's captions, and
    another in other classes', so that what is learnt of them holds for every class.
    """
    by_class = [{word for name in of_class for word in _words(name)} for of_class in names]
    named = set().union(*by_class)

    def tokens(caption: str, label: int) -> set[str]:
        return {
            "<name>" if word in by_class[label] else "<other name>" if word in named else word
            for word in _words(caption)
        } | ({"<any>"} if caption else set())

    hasher = FeatureHasher(_COLUMNS, input_type="string", alternate_sign=False)
    return hasher.transform(map(tokens, captions, labels))


def _words(text: str) -> list[str]:
    return [word.removesuffix("s") for word in re.findall(r"[^\W\d_]+", text.casefold())]


@dataclass(frozen=True)
class Captions(Evidence):
    """Evidence from words that go with wrong images, or with right ones."""

    words: csr_matrix
    """From `caption_words`, for every row."""

    def take(self, rows: Tensor) -> Evidence:
        return Captions(self.words[rows.cpu().numpy()])

    def revise(self, posterior: Posterior, state: Round) -> Posterior:
        """In the last round, add each caption's log-odds to those of its label being right."""
        data, right = state.data, posterior.meant[:, 0]
        has_words = torch.from_numpy(self.words.getnnz(1) > 0).to(right.device)
        rows = (data.noisy & has_words).nonzero()[:, 0].cpu().numpy()
        if not state.is_last or len(rows) < CONSTANTS.min_captions:
            return posterior
        rows = rows[:: -(-len(rows) // CONSTANTS.max_captions)]
        folds = deal(data.groups.cpu().numpy(), FOLDS)
        chances = right.cpu().numpy().clip(1e-3, 1 - 1e-3)
        shifts = np.zeros(len(right), np.float32)
        for fold in range(FOLDS):
            seen = rows[folds[rows] != fold]
            # Each row appears as right and as wrong, weighted by how likely each is.
            model = LogisticRegression(C=CONSTANTS.word_variance).fit(
                vstack([self.words[seen]] * 2),
                np.repeat([1, 0], len(seen)),
                np.concatenate([chances[seen], 1 - chances[seen]]),
            )
            usual = chances[seen].mean()
            logits = model.decision_function(self.words[folds == fold])
            shifts[folds == fold] = logits - np.log(usual / (1 - usual))
        revised = (right.logit(1e-6) + torch.from_numpy(shifts).to(right) * has_words).sigmoid()
        # The other origins keep their proportions. Any gain of theirs goes to the background.
        scale = ((1 - revised) / (1 - right).clamp_min(1e-6)).clamp_max(1)
        meant = torch.cat([revised[:, None], posterior.meant[:, 1:] * scale[:, None]], 1)
        return Posterior(meant, posterior.unmeant * scale[:, None], posterior.stray * scale)
