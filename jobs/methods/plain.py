"""The baseline: train on the labels as they are."""

import numpy as np
import torch

from weakshot.core.progress import Event, Listener
from weakshot.jobs.config import Config
from weakshot.jobs.methods import Method, Scoring
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import train_classifier
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import class_logits
from weakshot.jobs.stages.scores import Scored, score_stage


def score(context: RunContext, splits: Splits, config: Config) -> Scoring:
    """Every weight is 1. The score is the classifier's own probability of the given label."""
    classifier = train_classifier(context, splits, config)
    web = embed(context, splits, config, "web", classifier.backbone, "classifier")

    def compute(listener: Listener) -> Scored:
        labels, scores = torch.from_numpy(web.labels(classifier.classes)), np.empty(len(web))
        for rows, logits in class_logits(classifier, web, context.workers.device):
            scores[rows] = logits.softmax(1).gather(1, labels[rows, None])[:, 0].numpy()
            listener(Event(len(logits)))
        return Scored(scores, np.ones(len(web)))

    depends = ("plain", classifier.head.fingerprint)
    return Scoring(score_stage(context, config, web, depends, compute))


PLAIN = Method(score, denoises=False, finetunes=True, by_likeness=False)
