"""What a piece of work is told about the worker that runs it."""

from dataclasses import dataclass, field

import torch

from weakshot.core.progress import Listener, ignore
from weakshot.core.world import World
from weakshot.data_pipes.images.decoder_spec import DecoderSpec
from weakshot.data_pipes.images.decoders import best_decoder
from weakshot.distributed.settings import EngineSettings


@dataclass(frozen=True)
class WorkerContext:
    world: World = field(default_factory=World)
    report: Listener = ignore
    deepspeed: bool = False
    """Whether this is a Ray Train worker, whose optimisers DeepSpeed runs."""
    cores: int | None = None
    """Its share of a node's cores. None stands for all that this process may use."""

    def decoder(self, settings: EngineSettings, image_size: int) -> DecoderSpec:
        name = best_decoder() if settings.decoder == "auto" else settings.decoder
        return DecoderSpec(name, image_size, self.world.device, torch.get_num_threads())
