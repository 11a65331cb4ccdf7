"""The pack stage: every source becomes a manifest of images in shards."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from weakshot.core.errors import some
from weakshot.core.progress import Event, Listener
from weakshot.data_pipes.crew import Crew
from weakshot.data_pipes.loader.features import (
    FeatureStore,
    check_half,
    open_features,
    write_features,
)
from weakshot.data_pipes.manifest import Manifest, join, open_pack, read_skipped
from weakshot.data_pipes.packing.pack import (
    ImageFormat,
    pack,
    pack_identity,
    readable_again,
    repack,
)
from weakshot.data_pipes.packing.shard_index import IN_PLACE_SLACK, Index, is_clumped
from weakshot.data_pipes.samples import Samples, Skipped, with_distinct_ids
from weakshot.data_pipes.sources.listing import Listing
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.shards import Shards
from weakshot.data_pipes.storage.locations import Location
from weakshot.distributed.tasks.packing import crew_of
from weakshot.jobs.inputs.class_names import match_names
from weakshot.jobs.inputs.sources import Source, origins
from weakshot.jobs.pipeline.context import Job, SkippedFile
from weakshot.jobs.run.checks import EVALUATION_ROLES

Packed = tuple[Manifest, list[Skipped]]


def pack_sources(job: Job, sources: list[Source]) -> None:
    """Fill `job.sets`, `job.origins` and `job.skipped`."""
    manifests = []
    for number, source in enumerate(sources):
        earlier = sum(other.role == source.role for other in sources[:number])
        images, skipped = _packed(job, source.role + (f" {earlier + 1}" if earlier else ""), source)
        manifests.append(images)
        job.skipped += [SkippedFile(*row, source.name) for row in skipped]
    names = match_names([(s.name, m.classes) for s, m in zip(sources, manifests, strict=True)])
    for note in names.notes:
        job.note(note)
    for role in dict.fromkeys(source.role for source in sources):
        own = [number for number, source in enumerate(sources) if source.role == role]
        parts = [manifests[number].renamed(names.renames[number]) for number in own]
        job.sets[role] = join(parts)
        job.origins[role] = origins(job.sets[role], [sources[n] for n in own], [*map(len, parts)])


def _packed(job: Job, title: str, source: Source) -> Packed:
    assert job.config.pack.short_side is not None
    form, content = ImageFormat(job.config.pack.short_side, job.config.pack.quality), source.content
    if isinstance(content, Shards):
        return _index(job, title, source, content, form)
    if isinstance(content, Listing):
        folder = _pack(job, title, content, form)
        return open_pack(folder), read_skipped(folder)
    assert isinstance(content, Manifest)
    return content, read_skipped(content.files[0].parent)


def _stage(
    job: Job, title: str, depends: object, build: Callable[[Location, Crew], None], images: int
) -> Location:
    def on_workers(folder: Location, listener: Listener) -> None:
        build(folder, crew_of(job.workers, listener))

    return job.stage(title, "pack", 1, depends, on_workers, images).path


def _pack(job: Job, title: str, listing: Listing, form: ImageFormat) -> Location:
    def build(folder: Location, crew: Crew) -> None:
        pack(listing, folder, form, crew)

    depends: list[object] = [pack_identity(listing.fingerprint, form)]
    while True:
        folder = _stage(job, f"pack {title}", depends, build, len(listing.entries))
        if not (recovered := readable_again(listing, folder)) or recovered in depends:
            return folder
        depends.append(recovered)


def _index(job: Job, title: str, source: Source, shards: Shards, form: ImageFormat) -> Packed:
    index = Index(job.store.root / "shard-index", shards.labels, form, IN_PLACE_SLACK)
    keys = [index.key(tar) for tar in shards.tars]
    _stage(job, f"index {title}", keys, lambda _, crew: index.build(shards.tars, crew), shards.size)
    images, skipped, damaged = index.read(shards)
    if damaged:
        job.note(
            f"{source.name} has shards that are cut short: {some(damaged)}. "
            "Their whole samples are kept."
        )
    if source.role in EVALUATION_ROLES or not is_clumped(images):
        return images, skipped
    job.note(
        f"The shards of {source.name} are sorted by class, so a shuffled copy is kept in the store."
    )
    identity = pack_identity(images.fingerprint, form)

    def build(folder: Location, crew: Crew) -> None:
        repack(images, [], folder, identity, form, crew)

    return open_pack(_stage(job, f"shuffle {title}", identity, build, len(images))), skipped


def read_sources(job: Job, sources: list[Source]) -> None:
    """Fill `job.sets` and `job.origins` from sources that are all archives."""
    renames = match_names([(source.name, source.counts) for source in sources]).renames
    for role in dict.fromkeys(source.role for source in sources):
        own = [source for source in sources if source.role == role]
        archives = [
            source.content.renamed(changes)
            for source, changes in zip(sources, renames, strict=True)
            if source.role == role and isinstance(source.content, Archive)
        ]
        samples = Samples(with_distinct_ids(pa.concat_tables(a.table for a in archives)))
        job.sets[role] = _read(job, role, archives, samples)
        job.origins[role] = origins(samples, own, [*map(len, archives)])


def _read(job: Job, role: str, archives: list[Archive], samples: Samples) -> FeatureStore:
    def build(folder: Location, listener: Listener) -> None:
        def chunks() -> Iterator[np.ndarray]:
            for archive in archives:
                first = 0
                for chunk in archive.chunks():
                    yield check_half(chunk, range(first, len(archive)), f"{archive.path}, row ")
                    first += len(chunk)
                    listener(Event(len(chunk)))

        write_features(folder, samples, chunks(), archives[0].width, folder.name)

    depends, rows = [archive.fingerprint for archive in archives], sum(map(len, archives))
    return open_features(job.stage(f"read {role}", "npz", 1, depends, build, rows).path)
