"""One set of a run's results, open for review."""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.data_pipes.storage.locations import Location, stat
from weakshot.data_pipes.storage.store import Store
from weakshot.jobs.config import load_config
from weakshot.jobs.output.gallery_files import find_gallery
from weakshot.jobs.output.run_files import Run, complete_results
from weakshot.jobs.review import cards
from weakshot.jobs.review.beliefs import Beliefs, believe
from weakshot.jobs.review.gallery import MISLABELED, OUTLIER, Gallery
from weakshot.jobs.review.search import Query, Search
from weakshot.jobs.review.verdicts import UNSEEN, Verdicts

_VIEWS = 8
"""How many orderings are kept. That of a million images takes 8 MB."""


class OpenRun:
    """One set of a run's results, with the verdicts on it. Training again makes a new one."""

    def __init__(self, out: Location, before: "OpenRun | None" = None) -> None:
        complete_results(out)
        if not all((out / name).is_file() for name in ("metrics.json", "config.yaml")):
            raise UsageError(f"{out} is not a finished run. Give the --out folder of one.")
        self.stamp, self.metrics = stat(out / "metrics.json"), Run.open(out).metrics
        store = Store(load_config(out / "config.yaml", {"out": out}).store_folder())
        if find_gallery(store, out) is None:
            from weakshot.jobs.review.prepare import prepare

            prepare(out)
        if (stored := find_gallery(store, out)) is None:
            raise UsageError(f"The images cannot be indexed, since {store.root} is read-only.")
        self.gallery = Gallery(stored, store.root, out / "scores.parquet")
        self.verdicts = Verdicts(out, self.gallery)
        changed, self.changes = _compare(before, self)
        self.search = Search(self.gallery, changed)
        self.view = lru_cache(maxsize=_VIEWS)(self._view)
        self._scoring = threading.Lock()
        self._beliefs = believe(self.verdicts.now)

    def beliefs(self, *, wait: bool = True) -> Beliefs:
        """Return the beliefs by the verdicts so far or, without `wait`, the last that were made."""
        if wait:
            with self._scoring:
                if self._beliefs.review is not (review := self.verdicts.now):
                    self._beliefs = believe(review)
        return self._beliefs

    def _view(self, query: Query, visit: str) -> np.ndarray:
        """Return a query's pictures. They keep their order for one `visit`, whatever is learnt."""
        return self.search.rows(query, self.beliefs())

    def describe(self, rows: Sequence[int] | np.ndarray) -> list[cards.Card]:
        return cards.image_cards(rows, self.beliefs(wait=False), self.verdicts.now)


def _compare(before: OpenRun | None, after: OpenRun) -> tuple[np.ndarray, cards.Card | None]:
    """Mask the unreviewed pictures that a run flags otherwise than the one before it did."""
    if before is None:
        return np.zeros(len(after.gallery), bool), None
    old, new = (np.isin(run.gallery.issue, (MISLABELED, OUTLIER)) for run in (before, after))
    was, review = np.isin(after.gallery.ids, before.gallery.ids[old]), after.verdicts.now
    changed = (was != new) & (review.truth == UNSEEN) & (review.labels >= 0)
    figures = [
        {
            "top1": run.metrics.get("top1"),
            "classes": run.metrics["classes"],
            "flagged": int(n.sum()),
        }
        for run, n in ((before, old), (after, new))
    ]
    counts = {"flagged": int((changed & new).sum()), "cleared": int((changed & was).sum())}
    return changed, {"before": figures[0], "after": figures[1], **counts}
