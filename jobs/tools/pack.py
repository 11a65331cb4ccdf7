"""The pack command: a source becomes shards that any run, or any WebDataset reader, can use."""

import shlex
from contextlib import closing

from weakshot.core.errors import UsageError, some
from weakshot.data_pipes.manifest import PACK_MARKER, PACK_VERSION, Manifest, is_pack, read_skipped
from weakshot.data_pipes.packing.pack import (
    PARTS,
    ImageFormat,
    pack_identity,
    plan_pack,
    plan_repack,
    readable_again,
)
from weakshot.data_pipes.packing.shard_index import Index
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.settings import PackSettings
from weakshot.data_pipes.sources.kinds import open_source
from weakshot.data_pipes.sources.listing import Listing, printable
from weakshot.data_pipes.sources.shards import Shards
from weakshot.data_pipes.sources.spec import Spec, WrongLevel
from weakshot.data_pipes.storage.files import read_json
from weakshot.data_pipes.storage.locations import Location, children, remove_tree
from weakshot.distributed.tasks.packing import map_files, write_pack
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.inputs.sources import Source, count_classes, show_classes, show_sources
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.tables import write_csv
from weakshot.jobs.output.targets import LOCK, check_target, exclusively

_INDEX = ".index"


def pack_source(
    source: list[Spec],
    out: Location,
    form: ImageFormat,
    workers: Workers,
    display: Display,
    *,
    dry_run: bool,
) -> str:
    """Pack a source into `out`, resuming any earlier attempt, and return a summary.

    `form` gives the images' size and quality. `workers` are closed at the end.
    """
    PackSettings(*form)
    check_target("--out", out, [spec.location for spec in source])
    content = _open(source, out)
    listed = [Source("web", printable(str(source[0])), content)]
    counts, notes = count_classes(listed)
    show_sources(listed, display)
    show_classes({"images": counts["web"]}, display, every=dry_run)
    for note in notes:
        display.say(f"Note: {note}")
    identity = pack_identity(content.fingerprint, form)
    _check_out(out, identity)
    if dry_run:
        return "Nothing was written."
    with exclusively(out), closing(workers):
        workers.check()
        if isinstance(content, Shards):
            if not is_pack(out):
                _copy_shards(content, out, identity, form, workers, display)
            remove_tree(out / _INDEX)
        elif not is_pack(out) or readable_again(content, out):
            with display.bar("pack", len(content.entries)) as report:
                write_pack(plan_pack(content, out, form), workers, report)
    about, skipped = read_json(out / PACK_MARKER, PACK_VERSION), read_skipped(out)
    write_csv(out / "skipped.csv", Skipped._fields, skipped)
    if not (images := sum(shard["count"] for shard in about["shards"])):
        raise UsageError(
            f"{source[0]} has no readable image. {out / 'skipped.csv'} gives the reasons."
        )
    return (
        f"{images:,} images of {len(about['classes']):,} classes in {len(about['shards']):,} "
        f"shards: {out}\n{len(skipped):,} skipped: {out / 'skipped.csv'}"
    )


def _open(source: list[Spec], out: Location) -> Listing | Shards:
    try:
        content = open_source(source)
    except WrongLevel as error:
        commands = (
            shlex.join(["weakshot", "pack", str(part), "--out", str(out / name if name else out)])
            for name, part in sorted(error.better.items())
        )
        raise UsageError("\n  ".join([f"{error} Did you mean this?", *commands])) from None
    if not isinstance(content, Listing | Shards):
        what = "is already packed" if isinstance(content, Manifest) else "holds features"
        raise UsageError(f"{source[0]} {what}. Give it to `weakshot run` as it is.")
    return content


def _check_out(out: Location, identity: str) -> None:
    if is_pack(out):
        if read_json(out / PACK_MARKER, PACK_VERSION)["identity"] != identity:
            raise UsageError(
                f"--out {out} holds a pack of other files or settings. Delete it, or choose "
                "another folder."
            )
        return
    present = children(out).keys() - {LOCK} if out.is_dir() else set()
    if present and present.isdisjoint((PARTS, _INDEX)):
        raise UsageError(f"--out {out} is not empty. Choose a new or empty folder.")


def _copy_shards(
    shards: Shards,
    out: Location,
    identity: str,
    form: ImageFormat,
    workers: Workers,
    display: Display,
) -> None:
    """A pack stands alone, so it holds even the images that a run would read in place."""
    index = Index(out / _INDEX, shards.labels, form, slack=1)
    with display.bar("index", shards.size) as report:
        map_files(workers, index.add, index.missing(shards.tars), report)
    images, skipped, damaged = index.read(shards)
    if damaged:
        display.say(
            f"Note: These shards are cut short: {some(damaged)}. Their whole samples are kept."
        )
    with display.bar("pack", len(images)) as report:
        write_pack(plan_repack(images, skipped, out, identity, form), workers, report)
