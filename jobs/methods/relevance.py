"""The methods that judge web images from a few clean ones: SimNoiPro, the GCN and the baselines."""

import numpy as np

from weakshot.core.errors import some
from weakshot.core.progress import Listener
from weakshot.core.scoring.relevance.scorers import SCORERS, Options
from weakshot.distributed.tasks.per_class import map_classes
from weakshot.distributed.tasks.relevance import UNJUDGED, RelevanceTask
from weakshot.jobs.methods.verdict import Verdict
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.neighbours import neighbours_of, unit_rows
from weakshot.jobs.stages.scores import Scored, Scores, score_stage
from weakshot.jobs.stages.subsets import with_reviewed


def judge(job: Job) -> Verdict:
    config, method = job.config, job.config.method
    assert method is not None
    web = embed(job, "web", job.backbone)
    clean = with_reviewed(job, embed(job, "clean", job.backbone), web)
    web_rows, clean_rows = (dict(zip(s.classes, s.class_rows(), strict=True)) for s in (web, clean))
    shots = {rows: clean_rows[name] for name, rows in web_rows.items() if name in clean_rows}
    _note_thin_classes(job, web_rows, clean_rows, SCORERS[method].needs_graph)
    options = Options(config.relevance, config.simnoipro, config.seed)
    task = RelevanceTask(
        method,
        options,
        unit_rows(job, web, web),
        unit_rows(job, clean, web),
        shots,
        neighbours_of(job, web) if SCORERS[method].needs_graph else None,
    )

    def compute(listener: Listener) -> Scored:
        relevance = map_classes(job.workers, task, web.class_rows(), listener)
        weights = relevance.copy()
        for rows in shots if method == "clean-prototype" else ():
            weights[rows.start : rows.stop] = 0
        return Scored(relevance, weights)

    depends = (method, config.relevance, method == "simnoipro" and config.simnoipro, config.seed)
    scores = score_stage(job, web, (depends, config.features, clean.fingerprint), compute)
    if method != "beta-weighting":
        _note_flat_classes(job, scores, {n: r for n, r in web_rows.items() if r in shots})
    return Verdict(scores, Guidance(scores, by_class=True))


def _note_thin_classes(
    job: Job, web: dict[str, range], clean: dict[str, range], graph: bool
) -> None:
    if names := web.keys() - clean.keys():
        job.note(
            f"--clean has no image of {some(names)}, so their web images cannot be judged. "
            f"They all score {UNJUDGED} and train with equal weights."
        )
    if names := clean.keys() - web.keys():
        job.note(f"--web has no image of {some(names)}. They are learnt from --clean alone.")
    k = job.config.relevance.neighbours
    if graph and (small := [name for name, rows in web.items() if len(rows) < k and name in clean]):
        job.note(
            f"There are fewer than {k} web images of {some(small)}. Their graphs link nearly all "
            "images, so their scores are less sharp; a lower relevance.neighbours may help."
        )


def _note_flat_classes(job: Job, scores: Scores, classes: dict[str, range]) -> None:
    values = scores.column("score")
    flat = [n for n, r in classes.items() if len(r) > 1 and not np.ptp(values[r.start : r.stop])]
    if flat:
        job.note(
            f"All web images of {some(flat)} got the same score. Are they copies of one picture, "
            "such as a dead link's placeholder? If not, try a lower relevance.lr."
        )
