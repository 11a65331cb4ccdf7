"""The gallery stage: where each image lies, and small features for comparing the images."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch

from weakshot.core.models.pca import fit_projection
from weakshot.core.progress import Event, Listener
from weakshot.core.scoring.review import SCALE
from weakshot.data_pipes.loader.features import CHUNK_ROWS, FeatureStore, UnitRows
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.samples import IDENTITY
from weakshot.data_pipes.storage.files import replacing, write_table
from weakshot.data_pipes.storage.locations import Location
from weakshot.data_pipes.storage.store import Artifact
from weakshot.jobs.config import Config
from weakshot.jobs.output import gallery_files as files
from weakshot.jobs.pipeline import RunContext, Splits, trained_classes
from weakshot.jobs.stages.copies import Copies, with_inputs
from weakshot.jobs.stages.embed import embed
from weakshot.jobs.stages.review.verdicts import grey_thumbnails

WIDTH = 256
"""In int8, the features of a million images then take 256 MB, and a pass over them 0.1 s."""
_PLACE = [*IDENTITY, "shard", "offset", "length"]
_CPU = torch.device("cpu")


def build_gallery(
    context: RunContext, packed: Splits, splits: Splits, config: Config, copies: Copies
) -> Artifact:
    """Index the web and clean images for the review app.

    The web table starts with the judged copy of each picture, in the order of the features, which
    is by class. The other copies follow. Each row's `picture` is the row of its judged copy.

    Args:
        context: Runs the stage, and embeds the web images if the store lacks their features.
        packed: The sets as they were packed.
        splits: The sets after `remove_copies`, and before any class is merged or dropped.
        config: The run's config.
        copies: From `remove_copies`.
    """
    web, clean = packed["web"], splits.get("clean")
    assert isinstance(web, Manifest)
    features = embed(context, splits, config, "web")
    sets = {files.WEB: web} | ({files.CLEAN: clean} if isinstance(clean, Manifest) else {})
    # A shard in the store is named from its root, so that the run can be moved.
    root = f"{context.store.root}/"
    shards = {n: [str(shard.path).removeprefix(root) for shard in sets[n].shards] for n in sets}
    facts = {"shards": shards, "classes": trained_classes(config, splits)}

    def build(folder: Location, listener: Listener) -> dict[str, Any]:
        table = with_inputs(web.table.select(_PLACE), splits.origins["web"])
        grey = grey_thumbnails(web.sketches())
        thumbnails = pa.array(grey.view(f"V{grey.shape[1]}")[:, 0], pa.binary(grey.shape[1]))
        table = table.append_column("thumbnail", thumbnails)
        table = table.append_column("picture", pa.array(features.rows_at(copies.stand_ins)))
        table = table.append_column("withheld", pa.array(web.among(copies.withheld)))
        others = np.flatnonzero(copies.stand_ins != web.column("id"))
        write_table(folder / files.WEB, table.take(np.append(web.rows_of(features), others)))
        if files.CLEAN in sets:
            write_table(folder / files.CLEAN, sets[files.CLEAN].table.select(_PLACE))
        with replacing(folder / files.FEATURES) as scratch, scratch.open("wb") as file:
            _write_small_features(file, features, listener)
        return facts

    depends = (
        [manifest.fingerprint for manifest in sets.values()],
        (features.fingerprint, config.web, copies.withheld.tolist(), facts),
    )
    return context.stage("index for review", files.KIND, files.VERSION, depends, build, len(web))


def _write_small_features(file: Any, features: FeatureStore, listener: Listener) -> None:
    """Write a .npy of the centred unit features' first principal components, times SCALE."""
    units, count = UnitRows(features.file, features.mean), len(features)
    sample = units.read(np.arange(0, count, -(-count // CHUNK_ROWS)), _CPU)
    width = min(WIDTH, sample.shape[1])
    project = fit_projection([sample], torch.zeros(sample.shape[1]), width)
    header = {"descr": "|i1", "fortran_order": False, "shape": (count, width)}
    np.lib.format.write_array_header_1_0(file, header)
    for start in range(0, count, CHUNK_ROWS):
        chunk = project(units.read(range(start, min(count, start + CHUNK_ROWS)), _CPU))
        file.write((torch.nn.functional.normalize(chunk) * SCALE).round().char().numpy().tobytes())
        listener(Event(len(chunk)))
