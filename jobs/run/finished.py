"""Starting a run, or finding that it has finished. The second imports no torch, so it is quick.

A run leaves a receipt: digests of what was asked, of what it read, and of what it wrote.
"""

import hashlib
import os
import platform
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import weakshot
from weakshot.core.errors import UsageError
from weakshot.data_pipes.images.errors import UNREADABLE
from weakshot.data_pipes.storage.files import fingerprint, read_json, write_json
from weakshot.data_pipes.storage.locations import Location, children, locate, stat
from weakshot.jobs.config.schema import Config
from weakshot.jobs.inputs.sources import Source, find_sources
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.run_files import OUTPUTS, RUN_VERSION, VERDICTS, complete_results
from weakshot.jobs.output.targets import exclusively
from weakshot.jobs.output.versions import library_versions

RECEIPT = ".weakshot-finished"


@dataclass(frozen=True)
class Run:
    """A finished run: its directory, and what metrics.json holds."""

    out: Location
    metrics: dict[str, Any]

    @classmethod
    def open(cls, out: Location) -> "Run":
        return cls(out, read_json(out / "metrics.json", RUN_VERSION))


def run_unless_finished(config: Config, display: Display) -> Run:
    asked, sources = _asked(config), None
    if config.out is not None:
        complete_results(locate(config.out))
    if config.out is not None and (receipt := _receipt(out := locate(config.out), asked)):
        sources = find_sources(config)
        with exclusively(out):
            if (receipt["read"], receipt["wrote"]) == (_read(sources), _wrote(config, out)):
                display.say("This run has finished, and nothing has changed since.")
                return Run.open(out)
    from weakshot.jobs.run.run import execute, plan_run

    plan = plan_run(config, display, sources=sources)

    def sign() -> None:
        # A file that could not be read may be readable next time, with no other sign of change.
        if UNREADABLE.encode() not in (plan.out / "skipped.csv").read_bytes():
            digests = {"asked": asked, "read": _read(plan.sources)}
            write_json(
                plan.out / RECEIPT, RUN_VERSION, digests | {"wrote": _wrote(config, plan.out)}
            )

    return execute(plan, display, when_written=sign)


def _receipt(out: Location, asked: str) -> dict[str, Any] | None:
    """That of the same request. A damaged one only costs time."""
    with suppress(UsageError, OSError):
        receipt = read_json(out / RECEIPT, RUN_VERSION)
        if receipt.get("asked") == asked and {"read", "wrote"} <= receipt.keys():
            return receipt
    return None


def _asked(config: Config) -> str:
    """The settings, the files that they name besides sources, the code, and where it runs."""
    code, package = hashlib.sha256(), Path(weakshot.__file__).parent
    for folder in ("core", "data_pipes", "distributed", "jobs"):
        for file in sorted((package / folder).rglob("*.*")):
            if file.suffix in (".py", ".html", ".css", ".js"):
                code.update(file.read_bytes())
    if config.out and config.reviewed == str(locate(config.out) / VERDICTS):
        config = replace(config, reviewed=None)  # They always apply, and count among the results.
    named = [locate(name) for name in (config.reviewed, config.backbone) if name]
    # The decoder and the precision follow from the libraries and the hardware.
    host = (library_versions(), platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"))
    return fingerprint(
        config, [[*_stamps(location, 1)] for location in named], code.hexdigest(), host
    )


def _read(sources: Sequence[Source]) -> str:
    return fingerprint([(own.role, own.name, own.content.fingerprint) for own in sources])


def _wrote(config: Config, out: Location) -> str:
    """With the store, since deleting that is how to ask for everything afresh."""
    stamps = [[*_stamps(out / name, 2)] for name in OUTPUTS]
    return fingerprint(stamps, locate(config.store or out / "store").is_dir())


def _stamps(location: Location, depth: int) -> Iterator[object]:
    if location.is_file():
        yield location.name, stat(location)
    elif depth and location.is_dir():
        for name in sorted(children(location)):
            yield from _stamps(location / name, depth - 1)
