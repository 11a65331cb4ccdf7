"""SimNet's objective: relation classification on base pairs, against a discriminator."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from weakshot.core.models.classifier import Network
from weakshot.core.models.simnet import Discriminator, Factors, SimNetHead
from weakshot.core.objectives.base import Batch, Objective, Phase, frozen
from weakshot.core.objectives.losses import domain_loss, relation_loss
from weakshot.core.ops.transfer import to_device
from weakshot.core.rng import generator
from weakshot.core.settings import OptimizerSettings, SimNetSettings
from weakshot.core.world import World


class Similarity(Objective):
    """Trains SimNet (SimTrans, Appendix Eq. 3-4).

    It reads the stream `base` and, when adversarial, the stream `novel`. Each step then updates the
    discriminator first and SimNet second.
    """

    def __init__(self, simnet: Network[SimNetHead], settings: SimNetSettings, seed: int) -> None:
        super().__init__()
        self.simnet, self.settings, self.seed = simnet, settings, seed
        self.discriminator = Discriminator(settings.hidden) if settings.adversarial else None

    def optimizers(self) -> dict[str, OptimizerSettings]:
        return {name: self.settings for name, _ in self.named_children()}

    def phases(self, step: int, batches: Mapping[str, Batch], world: World) -> Iterator[Phase]:
        labels = batches["base"].labels
        size = len(labels)
        names = ["base"] if self.discriminator is None else ["base", "novel"]
        # One backbone pass and one gather serve both domains and both phases.
        features = self.simnet.features(torch.cat([batches[name].inputs for name in names]))
        gathered = world.gather(torch.cat(features.chunk(len(names)), dim=1), size)
        domains = self.simnet.head.factors(*gathered.chunk(len(names), dim=1))
        relation = relation_loss(self.simnet.head, domains[0], labels, world.share(size)) / size**2
        if self.discriminator is None:
            yield Phase("simnet", relation, {"relation": relation})
            return
        pairs, count = self._pairs(step, size, world)
        told_apart = self._domain_loss([factors.detach() for factors in domains], pairs) / count
        yield Phase("discriminator", told_apart, {"discriminator": told_apart})
        with frozen(self.discriminator):
            confused = self._domain_loss(domains, pairs) / count
            del domains  # Four [M, H] tensors that the backward pass does not read.
            yield Phase("simnet", relation - self.settings.beta * confused, {"relation": relation})

    def _pairs(self, step: int, size: int, world: World) -> tuple[Tensor, int]:
        """This rank's share of the pairs that the discriminator sees, and their number in all."""
        wanted = self.settings.adversarial_pairs
        if wanted == "all" or wanted >= size**2:
            local = world.share(size**2)
            return torch.arange(local.start, local.stop, device=world.device), size**2
        drawn = generator(self.seed, "pairs", step).choice(size**2, wanted, replace=False)
        return to_device(drawn[world.share(wanted)], world.device), wanted

    def _domain_loss(self, domains: list[Factors], pairs: Tensor) -> Tensor:
        assert self.discriminator is not None
        base, novel = domains
        on_base = domain_loss(self.discriminator, base, pairs, is_base=True)
        return on_base + domain_loss(self.discriminator, novel, pairs, is_base=False)
