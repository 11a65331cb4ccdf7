"""The predict command: a label for every image of a source."""

from collections.abc import Iterator
from itertools import count, tee

from weakshot.core.errors import UsageError
from weakshot.core.progress import Event
from weakshot.data_pipes.images.errors import BadImage
from weakshot.data_pipes.loader.features import check_half
from weakshot.data_pipes.packing.loading import load_source
from weakshot.data_pipes.packing.pack import ImageFormat
from weakshot.data_pipes.samples import Skipped
from weakshot.data_pipes.sources.kinds import open_source
from weakshot.data_pipes.sources.npz import Archive
from weakshot.data_pipes.sources.spec import Spec
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import describe
from weakshot.jobs.inference.model import Answers, Classifier, FeatureClassifier, find_model
from weakshot.jobs.output.display import Display
from weakshot.jobs.output.tables import fill_csv
from weakshot.jobs.output.targets import (
    check_replaceable,
    check_target,
    is_replaceable,
    remove_output,
    replacing_output,
)


def predict(
    model: Location,
    source: list[Spec],
    out: Location,
    display: Display,
    *,
    top_k: int = 1,
    threshold: float = 0,
    none_above: float = 1,
) -> str:
    """Label every image or row of a source, and return a summary.

    Args:
        model: A model folder, or the run that holds it.
        source: The images, or an .npz of features. It needs no labels.
        out: A CSV file. Any skipped files are listed in another beside it.
        display: Gets the progress bar.
        top_k: The number of labels for each image.
        threshold: Below this probability, the first label is `unknown`.
        none_above: Above this `none_of_these`, the first label is `none of these`.
    """
    if out.suffix.lower() != ".csv" or out.is_dir():
        raise UsageError(f"--out {out} must name a .csv file.")
    if out == source[0].location:
        raise UsageError(
            f"--out {out} is the source, which it would overwrite. Choose another name."
        )
    check_target("--out", out.parent, [])
    check_replaceable("--out", out)
    folder = find_model(model)
    answers = Answers(describe(folder)["classes"], top_k, threshold, none_above)
    content = open_source(source, labelled=False)
    if isinstance(content, Archive):
        found = _from_features(FeatureClassifier(folder), content, answers, display)
        with replacing_output("--out", out) as scratch:
            fill_csv(scratch, answers.columns, found)
        return f"{len(content):,} predictions: {out}{_write_skipped(out, [])}"
    classifier, predicted = Classifier(folder), 0
    total, skipped, loaded = load_source(content, ImageFormat(**classifier._pack))

    def rows() -> Iterator[tuple[object, ...]]:
        nonlocal predicted
        named, pictured = tee(loaded)
        images = (BadImage(image) if isinstance(image, str) else image for *_, image in pictured)
        with display.bar("predict", total) as report:
            for (name, *_), result in zip(named, classifier._stream(images), strict=True):
                report(Event(1))
                if isinstance(result, BadImage):
                    skipped.append(Skipped(name, str(result)))
                else:
                    predicted += 1
                    yield name, *answers.cells(result)
        if not predicted:
            cause = f" ({skipped[0].source}: {skipped[0].reason})" if skipped else ""
            raise UsageError(f"{source[0]} has no readable image{cause}.")

    with replacing_output("--out", out) as scratch:
        fill_csv(scratch, answers.columns, rows())
    return f"{predicted:,} predictions: {out}{_write_skipped(out, skipped)}"


def _write_skipped(out: Location, skipped: list[Skipped]) -> str:
    """List the skipped files under a name that the user has not taken, and return a summary."""
    names = (f"{out.name[:-4]}.skipped{f'-{n}' if n > 1 else ''}.csv" for n in count(1))
    beside = next(out.parent / name for name in names if is_replaceable(out.parent / name))
    if not skipped:
        remove_output(beside)
        return ""
    with replacing_output("The list of skipped files", beside) as scratch:
        fill_csv(scratch, Skipped._fields, sorted(skipped))
    return f"\n{len(skipped):,} skipped: {beside}"


def _from_features(
    classifier: FeatureClassifier, archive: Archive, answers: Answers, display: Display
) -> Iterator[tuple[object, ...]]:
    first = 0
    with display.bar("predict", len(archive)) as report:
        for chunk in archive.chunks():
            half = check_half(chunk, range(first, len(archive)), f"{archive.path}, row ")
            for row, result in enumerate(classifier._predictions(half), first):
                yield row, *answers.cells(result)
            first += len(chunk)
            report(Event(len(chunk)))
