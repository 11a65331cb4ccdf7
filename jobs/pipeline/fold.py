"""The sets of a settled job, ready to be sent to workers and trained on under many settings."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.locations import locate
from weakshot.distributed.workers.base import Workers
from weakshot.jobs.config.schema import Config
from weakshot.jobs.output.display import Display
from weakshot.jobs.pipeline.context import Job
from weakshot.jobs.pipeline.store import Artifact, Store


class Fold(NamedTuple):
    sets: dict[str, Samples]
    groups: dict[str, Samples]
    withheld: np.ndarray
    verified: dict[int, str | None]
    backbone: Artifact | None
    other: str | None

    @classmethod
    def of(cls, job: Job) -> "Fold":
        other = job.config.other if job.config.other in job.sets["web"].classes else None
        return cls(job.sets, job.groups, job.withheld, job.verified, job.backbone, other)

    def job(self, config: Config, display: Display, workers: Workers) -> Job:
        assert config.store is not None
        job = Job(replace(config, other=self.other), Store(locate(config.store)), display, workers)
        job.sets, job.groups, job.withheld = dict(self.sets), self.groups, self.withheld
        job.verified, job.backbone = self.verified, self.backbone
        return job
