"""The captions that some sources have beside their images."""

from contextlib import suppress
from itertools import islice

from weakshot.data_pipes.sources.listing import printable
from weakshot.data_pipes.sources.shards import PROBED_SAMPLES, Shards, Tar
from weakshot.data_pipes.sources.tables import CAPTION_NAMES, MAX_CAPTION
from weakshot.data_pipes.sources.tars import DamagedTar, Sample, is_text, read_samples


def has_captions(shards: Shards) -> bool:
    """Whether the first samples have captions, other than as their labels."""
    if shards.labels.origin in ("txt", *CAPTION_NAMES):
        return False
    with suppress(DamagedTar):
        samples = islice(read_samples(shards.tars[0].file, images=False), PROBED_SAMPLES)
        return any(map(_caption, samples))
    return False


def read_captions(tar: Tar) -> dict[str, str]:
    """Return a tar's captions, by the `source` of their images."""
    captions = {}
    with suppress(DamagedTar):  # Indexing has reported it.
        for sample in read_samples(tar.file, images=False):
            if caption := _caption(sample):
                captions[f"{tar.name}/{printable(sample.key)}"] = caption
    return captions


def _caption(sample: Sample) -> str:
    fields = (value for value in map(sample.fields().get, CAPTION_NAMES) if is_text(value))
    text = sample.texts.get("txt") or next(fields, "")
    return str(text)[:MAX_CAPTION].encode(errors="replace").decode()
