"""SimTrans (Chen et al. 2021): similarity learnt on base classes judges the web images."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np
import torch

from weakshot.core.errors import UsageError, some
from weakshot.core.models.simnet import SimNetHead
from weakshot.core.progress import Listener
from weakshot.core.rng import generator
from weakshot.core.scoring.simtrans import mean_similarity, unit_mean, weight_to_score
from weakshot.data_pipes.loader.feature_files import FeatureFile
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.weights import load_head
from weakshot.distributed.tasks.per_class import map_classes
from weakshot.jobs.config import Config
from weakshot.jobs.methods import Method, Scoring
from weakshot.jobs.pipeline import RunContext, Splits
from weakshot.jobs.stages.classifier import Guidance
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.evaluate import evaluate_pairs
from weakshot.jobs.stages.scores import Scored, score_stage
from weakshot.jobs.stages.simnet import train_simnet


def score(context: RunContext, splits: Splits, config: Config) -> Scoring:
    """Train SimNet, and weight each web image by its mean similarity to its class (Eq. 1)."""
    switches = config.simtrans
    if switches.graph and not config.finetune:
        context.note(
            "The backbone is frozen, so graph regularisation (Eq. 3) has nothing to train, and "
            "there is no warm-up. Add --finetune to use them."
        )
    if shared := set(splits["base"].classes) & set(splits["web"].classes):
        context.note(
            f"--base and --web share classes ({some(shared)}). Clean images of the web classes "
            "reach the classifier only through --clean or --generalized."
        )
    simnet = train_simnet(context, splits, config)
    web = embed(context, splits, config, "web", simnet.backbone, "SimNet")

    def compute(listener: Listener) -> Scored:
        scorer = partial(_class_weights, simnet.head.path, web.file, config.seed)
        weights = map_classes(context.workers, scorer, web.class_rows(), listener)
        return Scored(weight_to_score(weights), weights if switches.weights else np.ones(len(web)))

    depends = ("simtrans", simnet.head.fingerprint, switches.weights)
    scores = score_stage(context, config, web, depends, compute)
    guidance = Guidance(
        scores if switches.weights else None, simnet if switches.graph and config.finetune else None
    )
    role = next((role for role in ("test", "val") if role in splits), None)
    metrics = {"pairs": evaluate_pairs(context, splits, config, role, simnet)} if role else {}
    return Scoring(scores, guidance, metrics)


def _class_weights(
    simnet: Location, file: FeatureFile, seed: int, classes: list[range], device: torch.device
) -> list[np.ndarray]:
    """On a worker, return the weights of each class's rows, scaled to a mean of 1."""
    head, weights = SimNetHead.restore(load_head(simnet)).to(device), []
    for rows in classes:
        features = torch.from_numpy(file.read(rows)).to(device)
        means = mean_similarity(head, features, generator(seed, "columns", len(rows)))
        weights.append(unit_mean(means.cpu()).numpy())
    return weights


def _check(counts: Mapping[str, Counter[str]]) -> None:
    if len(counts["base"]) < 2:
        raise UsageError(
            f"--base has images of one class only, {some(counts['base'])}. SimNet learns from "
            "similar and dissimilar pairs, so it needs at least two."
        )
    if sum(count > 1 for count in counts["base"].values()) < 2:
        raise UsageError(
            "--base needs at least two classes with two or more images each, or SimNet sees no "
            "similar pairs. Add base images."
        )


SIMTRANS = Method(
    score, ("base",), _check, sections=("simnet", "simtrans"), uses_base=True, finetunes=True
)
