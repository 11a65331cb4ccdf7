"""The predict command: a label for every image of a source."""

from collections.abc import Iterator
from itertools import tee

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.data_pipes.crew import Crew
from weakshot.data_pipes.features import check_half
from weakshot.data_pipes.images import BadImage, Jpeg
from weakshot.data_pipes.manifest import Manifest, read_skipped
from weakshot.data_pipes.pack import Form, Loaded, load_listing
from weakshot.data_pipes.reader import ShardReader
from weakshot.data_pipes.shard_index import load_tar
from weakshot.data_pipes.sources.kinds import open_source
from weakshot.data_pipes.sources.listing import Listing, Skipped
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.shards import Shards, failed_downloads
from weakshot.data_pipes.sources.spec import Spec
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.display import Display
from weakshot.jobs.feature_model import FeatureClassifier, find_model
from weakshot.jobs.model import Classifier
from weakshot.jobs.tables import write_csv
from weakshot.jobs.targets import check_target

COLUMNS = ("source", "label", "probability")


def predict(model: Location, source: list[Spec], out: Location, display: Display) -> str:
    """Write `out`, and beside it the list of skipped files if there are any. Returns a summary."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UsageError(f"--out {out} must name a .csv file.")
    if out == source[0].location:
        raise UsageError(
            f"--out {out} is the source, which it would overwrite. Choose another name."
        )
    check_target("--out", out.parent, [])
    folder, content = find_model(model), open_source(source, labelled=False)
    if isinstance(content, Archive):
        write_csv(out, COLUMNS, _from_features(FeatureClassifier(folder), content, display))
        return f"{len(content):,} predictions: {out}"
    classifier, predicted = Classifier(folder), 0
    total, skipped, loaded = _images(content, Form(**classifier._pack))

    def rows() -> Iterator[tuple[str, str, float]]:
        nonlocal predicted
        named, pictured = tee(loaded)
        images = (BadImage(image) if isinstance(image, str) else image for *_, image in pictured)
        with display.bar("predict", total) as advance:
            for (name, *_), result in zip(named, classifier._stream(images), strict=True):
                advance(1, False)
                if isinstance(result, BadImage):
                    skipped.append(Skipped(name, str(result)))
                else:
                    predicted += 1
                    yield name, classifier.classes[result.argmax()], round(float(result.max()), 6)
        if not predicted:
            cause = f" ({skipped[0].source}: {skipped[0].reason})" if skipped else ""
            raise UsageError(f"{source[0]} has no readable image{cause}.")

    write_csv(out, COLUMNS, rows())
    summary, beside = (
        f"{predicted:,} predictions: {out}",
        out.parent / f"{out.name[:-4]}.skipped.csv",
    )
    if not skipped:
        beside.unlink(missing_ok=True)
        return summary
    write_csv(beside, Skipped._fields, sorted(skipped))
    return f"{summary}\n{len(skipped):,} skipped: {beside}"


def _images(
    content: Listing | Shards | Manifest, form: Form
) -> tuple[int, list[Skipped], Iterator[Loaded]]:
    """About how many there are, those known to be skipped, and each as packing would store it."""
    if isinstance(content, Listing):
        loaded = load_listing(content.root, form, content.entries, Crew())
        return len(content.entries), list(content.skipped), loaded
    if isinstance(content, Shards):
        skipped = [*content.missing, *(row for t in content.tars for row in failed_downloads(t))]
        tars = (load_tar(tar, content.labels, form, Crew()) for tar in content.tars)
        return content.size, skipped, (item for tar in tars for item, _ in tar)
    return len(content), read_skipped(content.files[0].parent), _packed(content)


def _from_features(
    classifier: FeatureClassifier, archive: Archive, display: Display
) -> Iterator[tuple[int, str, float]]:
    first = 0
    with display.bar("predict", len(archive)) as advance:
        for chunk in archive.chunks():
            half = check_half(chunk, range(first, len(archive)), f"{archive.path}, row ")
            for row, result in enumerate(classifier.probabilities(half), first):
                yield row, classifier.classes[result.argmax()], round(float(result.max()), 6)
            first += len(chunk)
            advance(len(chunk), False)


def _packed(manifest: Manifest) -> Iterator[Loaded]:
    reader = ShardReader(manifest, blocks=True)
    columns = map(manifest.column, ("source", "width", "height"))
    for row, (source, *size) in enumerate(zip(*columns, strict=True)):
        yield source, "", Jpeg(reader.read(np.array([row]))[0].tobytes(), *size)
