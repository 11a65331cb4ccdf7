"""The predict command: a label for every image of a source."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from weakshot.core.errors import UsageError
from weakshot.data_pipes.features import check_half
from weakshot.data_pipes.images import BadImage, Jpeg
from weakshot.data_pipes.manifest import Manifest, is_pack, open_pack, read_skipped
from weakshot.data_pipes.npz import Archive, is_archive, open_archive
from weakshot.data_pipes.reader import ShardReader
from weakshot.data_pipes.sources import Skipped, list_folder, printable
from weakshot.jobs.display import Display
from weakshot.jobs.feature_model import FeatureClassifier, find_model
from weakshot.jobs.model import Classifier
from weakshot.jobs.tables import write_csv
from weakshot.jobs.targets import check_target

COLUMNS = ("source", "label", "probability")


def predict(model: Path, source: Path, out: Path, display: Display) -> str:
    """Write `out`, and beside it the list of skipped files if there are any. Returns a summary."""
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UsageError(f"--out {out} must name a .csv file.")
    check_target("--out", out.parent, [])
    folder = find_model(model)
    if is_archive(source):
        archive = open_archive(source, labelled=False)
        write_csv(out, COLUMNS, _from_features(FeatureClassifier(folder), archive, display))
        return f"{len(archive):,} predictions: {out}"
    images: Iterator[Jpeg | Path]
    if is_pack(source):
        manifest, skipped = open_pack(source), read_skipped(source)
        names, images = manifest.table["source"].to_pylist(), _packed(manifest)
    else:
        listing = list_folder(source, labelled=False)
        names, skipped = [printable(entry.source) for entry in listing.entries], listing.skipped
        images = (listing.root / entry.source for entry in listing.entries)
    classifier, total = Classifier(folder), len(names) + len(skipped)

    def rows() -> Iterator[tuple[str, str, float]]:
        with display.bar("predict", len(names)) as advance:
            for name, result in zip(names, classifier._stream(images), strict=True):
                advance(1, False)
                if isinstance(result, BadImage):
                    skipped.append(Skipped(name, str(result)))
                else:
                    yield name, classifier.classes[result.argmax()], round(float(result.max()), 6)
        if len(skipped) == total:
            first = skipped[0]
            raise UsageError(f"{source} has no readable image ({first.source}: {first.reason}).")

    write_csv(out, COLUMNS, rows())
    summary, beside = (
        f"{total - len(skipped):,} predictions: {out}",
        out.with_suffix(".skipped.csv"),
    )
    if not skipped:
        beside.unlink(missing_ok=True)
        return summary
    write_csv(beside, Skipped._fields, sorted(skipped))
    return f"{summary}\n{len(skipped):,} skipped: {beside}"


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


def _packed(manifest: Manifest) -> Iterator[Jpeg]:
    reader = ShardReader(manifest, blocks=True)
    for row, size in enumerate(
        zip(manifest.column("width"), manifest.column("height"), strict=True)
    ):
        yield Jpeg(reader.read(np.array([row]))[0].tobytes(), *size)
