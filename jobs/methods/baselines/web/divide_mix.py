"""DivideMix (Li et al., ICLR 2020): each network's losses divide the data for the other."""

import math
import warnings
from collections.abc import Iterator, Mapping

import torch
from sklearn.mixture import GaussianMixture
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize, one_hot

from weakshot.core.objectives.base import Batch, Phase
from weakshot.core.ops.transfer import to_device
from weakshot.core.world import World
from weakshot.jobs.methods.baselines.objective import Setup, TwoNetworks, logits_of
from weakshot.jobs.methods.baselines.trainer import BaselineTrainer

WARMUP_SHARE, TEMPERATURE, MIXUP, UNLABELLED_WEIGHT = 0.2, 0.5, 0.5, 25


def clean_probability(losses: Tensor) -> Tensor:
    """The posterior of the lower of two Gaussians."""
    values = ((losses - losses.min()) / (losses.max() - losses.min()).clamp_min(1e-12)).cpu()
    mixture = GaussianMixture(2, max_iter=10, tol=1e-2, reg_covar=5e-4, random_state=0)
    with warnings.catch_warnings(action="ignore"):  # The authors stop it early too.
        posterior = mixture.fit(values[:, None].numpy()).predict_proba(values[:, None].numpy())
    return torch.from_numpy(posterior[:, mixture.means_.argmin()]).to(losses)


class DivideMix(TwoNetworks):
    VIEWS = 2
    losses: Tensor
    """[2, N]: each network's, when it last saw each row."""
    clean: Tensor

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.register_buffer("losses", torch.zeros(2, setup.rows))
        self.register_buffer("clean", torch.ones(2, setup.rows))

    def end_epoch(self, epoch: int, world: World) -> None:
        self.clean.copy_(torch.stack([*map(clean_probability, self.losses.flip(0))]))

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        batch, views = batches["view 0"], torch.cat(self.views(step, *batches.values()))
        size, progress = len(batch.labels), step / self.setup.steps
        with torch.no_grad():
            logits = torch.stack([logits_of(network, views) for network in self.networks])
            guesses = logits.unflatten(1, (2, size)).softmax(3).mean(1)
            chances = guesses.gather(2, batch.labels.expand(2, size)[..., None])[..., 0]
            self.losses[:, batch.rows] = -chances.clamp_min(1e-12).log()
        for number, name in enumerate(self.NETWORKS):
            if progress < WARMUP_SHARE:
                network_logits = logits_of(self.networks[number], views[number * size :][:size])
                each = cross_entropy(network_logits, batch.labels, reduction="none")
                loss = (batch.extras["weights"] * each).mean()
            else:
                loss = self._mix_match(step, number, batch, views, guesses)
            yield Phase(name, loss, {name: loss})

    def targets(self, number: int, batch: Batch, guesses: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each row keeps its label, and its refined or guessed one, sharpened."""
        clean = torch.maximum(self.clean[number, batch.rows], batch.extras["trusted"])[:, None]
        refined = torch.lerp(
            guesses[number], one_hot(batch.labels, guesses.shape[2]).float(), clean
        )
        soft = torch.where(clean > 0.5, refined, guesses.mean(0))
        return clean[:, 0] > 0.5, normalize(soft ** (1 / TEMPERATURE), p=1)

    def _mix_match(
        self, step: int, number: int, batch: Batch, views: Tensor, guesses: Tensor
    ) -> Tensor:
        labelled, targets = self.targets(number, batch, guesses)
        rng, targets = self.rng(f"mixup {number}", step), targets.repeat(2, 1)
        share = 0.5 - abs(rng.beta(MIXUP, MIXUP) - 0.5)
        partners = to_device(rng.permutation(len(views)), views.device)
        views, targets = (
            torch.lerp(x.float(), x[partners].float(), share) for x in (views, targets)
        )
        log_p = logits_of(self.networks[number], views).log_softmax(1)
        kept, dropped = (
            (mask * batch.extras["weights"]).repeat(2) for mask in (labelled, ~labelled)
        )
        fit = -(normalize(kept, p=1, dim=0) * (targets * log_p).sum(1)).sum()
        agree = (normalize(dropped, p=1, dim=0) * (log_p.exp() - targets).square().mean(1)).sum()
        prior = -(log_p.logsumexp(0) + math.log(log_p.shape[1] / len(log_p))).mean()
        ramp = min(1, (step / self.setup.steps - WARMUP_SHARE) / WARMUP_SHARE)
        return fit + ramp * UNLABELLED_WEIGHT * agree + prior


def run(trainer: BaselineTrainer) -> Tensor:
    first, second = trainer.fit(
        DivideMix, extras={"trusted": trainer.train.trusted.astype("float32")}
    )
    return (trainer.logits(first) + trainer.logits(second)) / 2
