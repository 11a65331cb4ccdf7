"""The pack command: a source becomes shards that any run, or any WebDataset reader, can use."""

from pathlib import Path

from weakshot.core.errors import UsageError
from weakshot.data_pipes.files import read_json
from weakshot.data_pipes.manifest import PACK_MARKER, PACK_VERSION, is_pack, open_pack, read_skipped
from weakshot.data_pipes.pack import PARTS, pack, pack_identity, readable_again
from weakshot.data_pipes.settings import PackSettings
from weakshot.data_pipes.sources import Skipped, list_folder
from weakshot.jobs.display import Display
from weakshot.jobs.tables import write_csv
from weakshot.jobs.targets import check_target


def pack_source(source: Path, out: Path, short_side: int, quality: int, display: Display) -> str:
    """Pack, resume or, if the work is already done, do nothing. Returns a summary."""
    PackSettings(short_side, quality)
    if is_pack(source):
        raise UsageError(f"{source} is already packed. Give it to `weakshot run` as it is.")
    listing = list_folder(source)
    check_target("--out", out, [source])
    identity = pack_identity(listing, short_side, quality)
    if is_pack(out) and read_json(out / PACK_MARKER, PACK_VERSION)["identity"] != identity:
        raise UsageError(
            f"--out {out} holds a pack of other files or settings. Delete it, or choose another "
            "folder."
        )
    if out.exists() and any(out.iterdir()) and not (is_pack(out) or (out / PARTS).is_dir()):
        raise UsageError(f"--out {out} is not empty. Choose a new or empty folder.")
    if not is_pack(out) or readable_again(listing, out):
        with display.bar("pack", len(listing.entries)) as advance:
            pack(
                listing,
                out,
                short_side=short_side,
                quality=quality,
                advance=lambda images: advance(images, False),
            )
    manifest, skipped = open_pack(out), read_skipped(out)
    write_csv(out / "skipped.csv", Skipped._fields, skipped)
    if not len(manifest):
        raise UsageError(
            f"{source} has no readable image. {out / 'skipped.csv'} gives the reasons."
        )
    return (
        f"{len(manifest):,} images of {len(manifest.classes):,} classes in "
        f"{len(manifest.shards):,} shards: {out}\n{len(skipped):,} skipped: {out / 'skipped.csv'}"
    )
