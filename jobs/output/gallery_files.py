"""Where a run's gallery lies in the store. It is the index that the review app reads.

The gallery does not depend on the scores or the verdicts, so later runs reuse it. It is a cache,
which `weakshot review` builds again if it is missing.
"""

from contextlib import suppress

from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact, Store

KIND, VERSION = "gallery", 1
WEB, CLEAN, FEATURES = "web.parquet", "clean.parquet", "features.npy"
_LINKS = "gallery-links"


def link_gallery(store: Store, out: Location, gallery: Artifact) -> None:
    """Record that the results now in `out` were made from this gallery's images."""
    with suppress(OSError):  # A shared store may be read-only, and the run itself has succeeded.
        store.publish(_LINKS, _results(out), {"gallery": gallery.fingerprint})


def find_gallery(store: Store, out: Location) -> Artifact | None:
    """Return the gallery of the results in `out`, if the store has it."""
    link = store.find(_LINKS, _results(out))
    return link and store.find(KIND, link.facts["gallery"])


def _results(out: Location) -> str:
    """metrics.json holds the run's timings, so no two runs share one."""
    return fingerprint(VERSION, (out / "metrics.json").read_bytes().decode())
