"""What the browser is told about images, groups and classes, as JSON values.

Ids are sent as text, since JavaScript's numbers cannot hold them.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from weakshot.jobs.review.beliefs import Beliefs
from weakshot.jobs.review.gallery import AMBIGUOUS, ISSUES, MISLABELED, NO_CLASS, OUTLIER
from weakshot.jobs.review.search import Search
from weakshot.jobs.review.verdicts import UNSEEN, Review

EXAMPLES = 6
"""The verified images, and the best ones, that the large view shows of a class."""
GROUP_SAMPLE = 16
MAX_COPIES = 20
Card = dict[str, Any]


def image_cards(rows: Iterable[int], beliefs: Beliefs, review: Review) -> list[Card]:
    """Describe pictures. Their verdicts come from `review`, which may be newer than `beliefs`."""
    gallery, names = review.gallery, [*review.gallery.classes, None]
    cards = []
    for row in map(int, rows):
        label, truth = review.labels[row], review.truth[row]
        kind = {label: "right", NO_CLASS: "wrong", UNSEEN: None}.get(truth, "relabel")
        if truth == NO_CLASS and (said := review.verdict(row)):  # That class has been dropped.
            truth = gallery.numbers[said]
            kind = "right" if truth == gallery.labels[row] else "relabel"
        cards.append(
            {
                "id": str(gallery.ids[row]),
                "source": gallery.web.cell("source", row),
                "label": names[label] or names[gallery.labels[row]],
                "score": float(beliefs.score[row]),
                "issue": ISSUES[beliefs.issue[row]],
                "suggested": names[beliefs.suggested[row]],
                "copies": int(gallery.copies[row]),
                "verdict": kind,
                "newLabel": names[truth] if kind == "relabel" else None,
                "stored": review.verdict(row),
            }
        )
    return cards


def details(row: int, beliefs: Beliefs, search: Search) -> Card:
    """Return a picture's files, and examples of its own class and of the suggested one."""
    gallery = beliefs.review.gallery
    (card,) = image_cards([row], beliefs, beliefs.review)
    copies = np.flatnonzero(gallery.picture_of == row)[:MAX_COPIES]
    return {
        "files": [gallery.web.cell("source", copy) for copy in copies],
        "classes": [
            {"label": label, **_examples(label, row, beliefs, search)}
            for label in filter(None, (card["label"], card["suggested"]))
        ],
    }


def _examples(label: str, shown: int, beliefs: Beliefs, search: Search) -> Card:
    review, gallery = beliefs.review, beliefs.review.gallery
    number, members = gallery.numbers[label], search.members(label, review)
    vouched = np.flatnonzero(review.truth == number)
    verified = gallery.ids[vouched[vouched != shown]]
    if gallery.clean is not None:
        is_member = review.fates[gallery.clean.labels(gallery.classes)] == number
        verified = np.append(gallery.clean.column("id")[is_member], verified)
    members = members[(review.truth[members] == UNSEEN) & (members != shown)]
    best = gallery.ids[members[np.argsort(-beliefs.score[members])[:EXAMPLES]]]
    return {"verified": [*map(str, verified[:EXAMPLES])], "best": [*map(str, best)]}


def group_cards(label: str, beliefs: Beliefs, review: Review, search: Search) -> list[Card]:
    """Describe a class's look-alike groups, from the one that the run trusted least."""
    members, groups = search.members(label, review), search.groups(label, review)
    first = review.gallery.score  # Unlike the beliefs, it keeps the page still between verdicts.
    cards = []
    for group in sorted(np.unique(groups), key=lambda g: first[members[groups == g]].mean()):
        rows = members[groups == group]
        # An even sample from worst to best shows a mixed group for what it is.
        spread = np.unique(np.linspace(0, len(rows) - 1, GROUP_SAMPLE).round().astype(int))
        cards.append(
            {
                "group": int(group),
                "count": len(rows),
                "open": int((review.truth[rows] == UNSEEN).sum()),
                "score": float(beliefs.score[rows].mean()),
                "images": image_cards(rows[first[rows].argsort()[spread]], beliefs, review),
            }
        )
    return cards


def summary(beliefs: Beliefs) -> Card:
    """Count the pictures by what is known of them, in all and by class."""
    review, gallery, is_open = beliefs.review, beliefs.review.gallery, beliefs.open
    suspect, seen = beliefs.flagged & is_open, review.truth != UNSEEN
    filed = np.where(review.labels == NO_CLASS, gallery.labels, review.labels)
    sizes, flags, answers = (
        np.bincount(labels, minlength=len(gallery.classes)).tolist()
        for labels in (filed, filed[suspect], filed[seen])
    )
    issues = np.bincount(beliefs.issue[is_open], minlength=len(ISSUES)).tolist()
    doubt = 1 - beliefs.score
    return {
        "counts": {
            "all": int((review.labels != NO_CLASS).sum()),
            "flagged": int(suspect.sum()),
            **{ISSUES[issue]: issues[issue] for issue in (0, MISLABELED, OUTLIER, AMBIGUOUS)},
            "copies": int((((gallery.copies > 1) | gallery.withheld) & (review.labels >= 0)).sum()),
            "reviewed": int(seen.sum()),
        },
        "errors": round(float(doubt[is_open].sum(dtype=np.float64))),
        "unflaggedErrors": round(float(doubt[is_open & ~suspect].sum(dtype=np.float64))),
        "calibrated": gallery.is_calibrated,
        "waiting": len(review.waiting),
        "classes": [
            {"name": name, "count": size, "flagged": flagged, "reviewed": reviewed}
            | {"fate": review.class_verdict(name)}
            for name, size, flagged, reviewed in zip(
                gallery.classes, sizes, flags, answers, strict=True
            )
        ],
    }
