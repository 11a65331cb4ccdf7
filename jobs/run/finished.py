"""Starting a run, or finding that it has finished. The latter imports no torch, so it is quick.

A whole run is an artifact of the store, as each of its stages is. Its fingerprint covers what was
asked and the files that it wrote, and its one fact is the fingerprint of the sources that it read.
"""

import hashlib
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.images.errors import UNREADABLE
from weakshot.data_pipes.storage.files import fingerprint
from weakshot.data_pipes.storage.locations import Location, children, locate, stat
from weakshot.data_pipes.storage.store import Artifact, Store
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.sources import Source, find_sources
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.run_files import OUTPUTS, VERDICTS, Run, complete_results
from weakshot.jobs.output.targets import exclusively
from weakshot.jobs.output.versions import library_versions


def run_unless_finished(config: Config, display: Display) -> Run:
    """Plan and execute a run, unless its settings, code, sources and results are all unchanged.

    This is what `weakshot run` and `weakshot.run` do.
    """
    out, asked, sources = config.run_folder(), _asked(config), None
    store = Store(config.store_folder())

    def key() -> str:
        return fingerprint(asked, [[*_stamps(out / name, 2)] for name in OUTPUTS])

    def finished() -> Artifact | None:
        with suppress(UsageError, OSError):  # A damaged marker only costs time.
            return store.find("run", key())
        return None

    def publish() -> None:
        # A file that could not be read may be readable next time, with no other sign of change.
        if UNREADABLE.encode() not in (out / "skipped.csv").read_bytes():
            with suppress(OSError):  # A shared store may be read-only, and this only saves time.
                store.publish("run", key(), {"sources": _read(plan.sources)})

    complete_results(out)
    if finished():
        sources = find_sources(config)
        with exclusively(out):
            if (run := finished()) and run.facts.get("sources") == _read(sources):
                display.say("This run has finished, and nothing has changed since.")
                return Run.open(out)
    from weakshot.jobs.run.plan import plan_run
    from weakshot.jobs.run.run import execute

    plan = plan_run(config, display, sources=sources)
    return execute(plan, display, when_written=publish)


def _asked(config: Config) -> str:
    """Fingerprint the settings, the files that they name besides sources, the code and the host."""
    code, package = hashlib.sha256(), Path(__file__).parents[2]
    for folder in ("core", "data_pipes", "distributed", "jobs"):
        for file in sorted((package / folder).rglob("*.*")):
            if file.suffix in (".py", ".html", ".css", ".js"):
                code.update(file.read_bytes())
    if config.reviewed == str(config.run_folder() / VERDICTS):
        config = replace(config, reviewed=None)  # They always apply, and count among the results.
    names = (config.reviewed, config.backbone, config.text_model, config.classes)
    named = [locate(name) for name in names if name]
    # The decoder and the precision follow from the libraries and the hardware.
    host = (library_versions(), platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return fingerprint(
        config, [[*_stamps(location, 1)] for location in named], code.hexdigest(), host
    )


def _read(sources: Sequence[Source]) -> str:
    return fingerprint([(source.role, source.name, source.fingerprint) for source in sources])


def _stamps(location: Location, depth: int) -> Iterator[object]:
    """Yield the name, size and change stamp of each file, down to `depth` folders deep."""
    if location.is_file():
        yield location.name, stat(location)
    elif depth and location.is_dir():
        for name in sorted(children(location)):
            yield from _stamps(location / name, depth - 1)
