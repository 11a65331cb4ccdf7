"""Reading any source's images once, each as packing would store it."""

from collections.abc import Iterator

import numpy as np

from weakshot.data_pipes.images.normalise import Jpeg
from weakshot.data_pipes.loader.reader import ShardReader
from weakshot.data_pipes.manifest import Manifest, read_skipped
from weakshot.data_pipes.packing.pack import ImageFormat, Loaded, load_listing
from weakshot.data_pipes.packing.shard_index import load_tar
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources.listing import Listing
from weakshot.data_pipes.sources.shards import Shards, failed_downloads
from weakshot.data_pipes.threads import DecodeThreads


def load_source(
    content: Listing | Shards | Manifest, form: ImageFormat
) -> tuple[int, list[Skipped], Iterator[Loaded]]:
    """Read a source's images lazily, each as packing would store it.

    Returns:
        Roughly how many images there are, the inputs that are already known to be skipped, and an
        iterator over all the others.
    """
    if isinstance(content, Listing):
        loaded = load_listing(content.root, form, content.entries, DecodeThreads())
        return len(content.entries), list(content.skipped), loaded
    if isinstance(content, Shards):
        skipped = [*content.missing, *(row for t in content.tars for row in failed_downloads(t))]
        tars = (load_tar(tar, content.labels, form, DecodeThreads()) for tar in content.tars)
        return content.size, skipped, (item for tar in tars for item, _ in tar)
    return len(content), read_skipped(content.files[0].parent), _packed(content)


def _packed(manifest: Manifest) -> Iterator[Loaded]:
    reader = ShardReader(manifest, blocks=True)
    columns = map(manifest.column, ("source", "label", "width", "height"))
    for row, (source, label, *size) in enumerate(zip(*columns, strict=True)):
        yield source, label, Jpeg(reader.read(np.array([row]))[0].tobytes(), *size)
