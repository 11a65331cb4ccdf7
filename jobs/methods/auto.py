"""`auto`: every kind of evidence that the run has, weighed by the data itself."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from weakshot.core.errors import UsageError, some
from weakshot.core.progress import Event, Listener, ignore
from weakshot.core.scoring.auto.components import Candidates
from weakshot.core.scoring.auto.decisions import decide
from weakshot.core.scoring.auto.diagnoses import bursts, doubtful_shots, junk_classes, twin_classes
from weakshot.core.scoring.auto.evidence.anchors import Anchors
from weakshot.core.scoring.auto.evidence.base import Evidence
from weakshot.core.scoring.auto.evidence.base_classes import BaseClasses
from weakshot.core.scoring.auto.evidence.captions import Captions, caption_words
from weakshot.core.scoring.auto.evidence.look_alikes import LookAlikes
from weakshot.core.scoring.auto.evidence.membership import NAME, Membership
from weakshot.core.scoring.auto.evidence.names import NameFits
from weakshot.core.scoring.auto.evidence.other_meanings import OtherMeanings
from weakshot.core.scoring.auto.evidence.probe import Probe
from weakshot.core.scoring.auto.evidence.rivals import Rivals
from weakshot.core.scoring.auto.model import PASSES, fit_auto
from weakshot.core.scoring.auto.noise import Posterior
from weakshot.core.scoring.auto.rows import NO_CLASS, UNKNOWN, Labelling
from weakshot.data_pipes.loader.features import FeatureStore, UnitRows
from weakshot.data_pipes.samples import Samples
from weakshot.distributed.tasks.auto import ClosenessTask, ShardedRows
from weakshot.distributed.tasks.graphs import NeighbourFiles
from weakshot.jobs.config import Config
from weakshot.jobs.inputs.class_texts import spoken
from weakshot.jobs.methods import Method, Scoring, auto_results
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.scores import Scored, neighbours_of, score_stage, unit_rows
from weakshot.jobs.stages.words.names import LOOK

VERSION = 9
"""Raise it whenever a change to the model changes the scores."""


def score(
    context: RunContext, splits: Splits, config: Config, without: Collection[str] = ()
) -> Scoring:
    """Fit the noise model, and give each web image a score, a weight and an issue.

    `without` names kinds of evidence to leave out, for measuring what they add.
    """
    roles: list[str] = [role for role in ("web", "clean", "base") if role in splits]
    stores = {role: embed(context, splits, config, role) for role in roles}
    web, judged = stores["web"], {role: stores[role] for role in roles if role != "base"}
    classes = sorted({name for store in judged.values() for name in store.classes})
    given = _labelling(splits, config, judged, classes)
    neighbours = neighbours_of(context, config, web)
    views, names = _views(splits, judged, classes)

    def compute(listener: Listener) -> Scored:
        centre = web.balanced_mean(given.noisy[: len(web)].numpy()) * config.features.centre
        files = [(UnitRows(store.file, centre), len(store)) for store in judged.values()]
        leaders = bursts(neighbours.read(rows, torch.device("cpu")) for rows in web.class_rows())
        membership = Membership(views)
        evidence = {
            "base": _base(context, stores["base"], web, centre) if "base" in stores else Evidence(),
            "probe": Probe(),
            "anchors": Anchors(),
            "other-meanings": Evidence(),  # It depends on which shots are believed.
            "look-alikes": LookAlikes(by_verified=NAME not in views),
            "membership": membership if views else Evidence(),
            "captions": _captions(splits, judged, given, classes),
            "rivals": Rivals(names) if names else Evidence(),
        }
        if unknown := {*without} - evidence.keys():
            raise UsageError(f"{some(unknown)} is no evidence. Choose from {some(evidence)}.")

        def fit(data: Labelling, listener: Listener) -> tuple[Candidates, Posterior]:
            data = data.counting_once(leaders)
            if task := _closeness_task(config, judged, data, neighbours):
                closeness = task.spread(context.workers, data.web, len(data.labels))
                evidence["other-meanings"] = OtherMeanings(closeness, NAME not in views)
            kinds = [kind for name, kind in evidence.items() if name not in without]
            rows = ShardedRows(files, context.workers, listener)
            return fit_auto(rows, len(web.mean), data, kinds, config.seed)

        data = given
        candidates, posterior = fit(data, _by_the_pass(listener, len(web), len(data.labels)))
        if (doubtful := doubtful_shots(candidates, data)).any():
            data = _labelling(splits, config, judged, classes, doubtful[len(web) :].numpy())
            evidence["other-meanings"] = Evidence()
            candidates, posterior = fit(data, ignore)
        junk = junk_classes(candidates, data)
        decisions = decide(candidates.classes, posterior, data, junk, leaders)
        findings = {
            "junk": [classes[number] for number in junk.nonzero()[:, 0]],
            "twins": [(classes[a], classes[b]) for a, b in twin_classes(candidates, data)],
            "shots": auto_results.doubts(judged.get("clean"), candidates, doubtful, classes),
            "shares": membership.shares,
        }
        return auto_results.scored(decisions, posterior, data, classes)._replace(findings=findings)

    depends = (
        ("auto", VERSION, config.seed, config.features, config.other, config.relevance.neighbours),
        [store.fingerprint for store in stores.values()],
        [words and words.fingerprint for words in (splits.views, splits.captions)],
        (splits.withheld.tolist(), sorted(splits.verified.items())),
        *sorted(without),
    )
    scores = score_stage(context, config, web, depends, compute)
    doubtful = _with_copies(splits, [shot["id"] for shot in scores.findings["shots"]])
    guidance = Guidance(scores, by_class=True, doubtful=doubtful)
    return Scoring(scores, guidance, auto_results.report(context, splits, scores))


def _with_copies(splits: Splits, shots: list[int]) -> tuple[int, ...]:
    """Return these ids of clean images, and those of their copies among the clean ones."""
    if not shots:
        return ()
    clean = splits["clean"]
    groups = splits.groups_of("clean", clean)
    return tuple(clean.column("id")[np.isin(groups, groups[clean.rows_at(shots)])].tolist())


def _views(
    splits: Splits, stores: dict[str, FeatureStore], classes: list[str]
) -> tuple[dict[str, Tensor], NameFits | None]:
    """The text model's views of the rows [web; clean], and its names' fits, where it has them."""
    if splits.views is None:
        return {}, None
    table = splits.views.of(*stores.values())
    look, fit, rival_fit = (
        torch.tensor(table[name].to_numpy()).float() for name in (LOOK, NAME, "rival_fit")
    )
    if not fit.isfinite().any():
        return {LOOK: look}, None
    rivals = torch.tensor(Samples(pa.table({"label": table["rival"]})).labels(classes))
    return {LOOK: look, NAME: fit}, NameFits(fit, rivals, rival_fit)


def _captions(
    splits: Splits, stores: dict[str, FeatureStore], data: Labelling, classes: list[str]
) -> Evidence:
    if splits.captions is None:
        return Evidence()
    texts = splits.captions.of(*stores.values())["caption"].fill_null("").to_pylist()
    return Captions(caption_words(texts, data.labels.tolist(), [*map(spoken, classes)]))


def _labelling(
    splits: Splits,
    config: Config,
    stores: dict[str, FeatureStore],
    classes: list[str],
    doubtful: np.ndarray | None = None,
) -> Labelling:
    """Collect what is given and known of each row's class: the web rows, then the clean ones.

    The clean rows of the mask `doubtful` are neither learnt from nor believed.
    """
    web, numbers = stores["web"], {name: number for number, name in enumerate(classes)}
    labels = np.concatenate([store.labels(classes) for store in stores.values()])
    groups = np.concatenate([splits.groups_of(role, store) for role, store in stores.items()])
    known, silent = labels.copy(), np.ones(len(labels), bool)
    known[: len(web)], silent[: len(web)] = UNKNOWN, web.among(splits.withheld)
    # A picture among the clean ones counts once, and fixes the class of its web copies.
    pictures, firsts = np.unique(groups[len(web) :], return_index=True)
    if doubtful is not None:
        pictures, firsts = pictures[~doubtful[firsts]], firsts[~doubtful[firsts]]
    silent[len(web) + firsts] = False
    copies = np.flatnonzero(np.isin(groups[: len(web)], pictures))
    known[copies] = labels[len(web) + firsts[np.searchsorted(pictures, groups[copies])]]
    silent[copies] = True
    reviewed = web.rows_at(list(splits.verified))
    known[reviewed] = [numbers.get(name or "", NO_CLASS) for name in splits.verified.values()]
    columns = {"labels": labels, "known": known, "silent": silent, "groups": groups}
    tensors = {name: torch.from_numpy(values) for name, values in columns.items()}
    return Labelling(len(classes), len(web), other=numbers.get(config.other or ""), **tensors)


def _closeness_task(
    config: Config, stores: dict[str, FeatureStore], data: Labelling, neighbours: NeighbourFiles
) -> ClosenessTask | None:
    """Prepare to measure each web image's closeness to its class's verified images, if any."""
    web, shots = stores["web"], {}
    verified = (data.shots | (data.reviewed & (data.known == data.labels))).nonzero()[:, 0]
    labels = data.labels[verified]
    for rows in web.class_rows():
        class_shots = verified[labels == data.labels[rows.start]]
        if len(class_shots) and len(rows) > 1:
            shots[rows] = (
                class_shots[class_shots >= data.web] - data.web,
                class_shots[class_shots < data.web],
            )
    if not shots:
        return None
    clean = unit_rows(config, stores["clean"], web) if "clean" in stores else None
    return ClosenessTask(unit_rows(config, web, web), clean, shots, neighbours)


def _base(
    context: RunContext, base: FeatureStore, web: FeatureStore, centre: np.ndarray
) -> BaseClasses:
    rows = ShardedRows([(UnitRows(base.file, centre), len(base))], context.workers, ignore)
    labels = torch.from_numpy(base.labels(base.classes))
    return BaseClasses(
        rows, labels, torch.tensor([name not in web.classes for name in base.classes])
    )


def _by_the_pass(listener: Listener, images: int, rows: int) -> Listener:
    """Report all the passes over `rows` as one over `images`."""
    done = 0

    def listen(event: Event) -> None:
        nonlocal done
        before, done = done, done + event.images * images
        listener(Event(done // (rows * PASSES) - before // (rows * PASSES)))

    return listen


AUTO = Method(
    score, classifier="cosine", uses_base=True, reads_words=True, by_likeness=False, relabels=True
)
