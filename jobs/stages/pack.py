"""The pack stage: every source becomes shards and a manifest."""

from pathlib import Path

from weakshot.data_pipes.manifest import Manifest, join, open_pack, read_skipped
from weakshot.data_pipes.pack import pack, pack_identity, readable_again
from weakshot.data_pipes.sources import Listing, printable
from weakshot.distributed.place import Event, Listener
from weakshot.jobs.inputs import Source, origins
from weakshot.jobs.job import Job, SkippedFile


def pack_sources(job: Job, sources: list[Source]) -> list[SkippedFile]:
    """Fill `job.sets`, and return the files that were left out."""
    parts: dict[str, list[Manifest]] = {}
    skipped = []
    for source in sources:
        earlier = parts.setdefault(source.role, [])
        title = f"pack {source.role}" + (f" {len(earlier) + 1}" if earlier else "")
        content = source.content
        folder = _pack(job, title, content) if isinstance(content, Listing) else source.path
        earlier.append(open_pack(folder))
        skipped += [SkippedFile(*row, printable(str(source.path))) for row in read_skipped(folder)]
    job.sets |= {role: join(manifests) for role, manifests in parts.items()}
    paths = [source.path for source in sources if source.role == "web"]
    job.origins = origins(job.sets["web"], paths, [len(part) for part in parts["web"]])
    return skipped


def _pack(job: Job, title: str, listing: Listing) -> Path:
    short_side, quality = job.config.pack.short_side, job.config.pack.quality
    assert short_side is not None

    def build(folder: Path, listener: Listener) -> None:
        def advance(images: int) -> None:
            listener(Event(images))

        pack(listing, folder, short_side=short_side, quality=quality, advance=advance)

    depends: list[object] = [pack_identity(listing, short_side, quality)]
    while True:
        folder = job.stage(title, "pack", 1, depends, build, len(listing.entries)).path
        if not (recovered := readable_again(listing, folder)) or recovered in depends:
            return folder
        depends.append(recovered)
