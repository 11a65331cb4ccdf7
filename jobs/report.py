"""report.html: the run at a glance, in one file that needs no network and runs no script."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from weakshot.data_pipes.files import write_text
from weakshot.data_pipes.manifest import Manifest
from weakshot.data_pipes.reader import ShardReader
from weakshot.data_pipes.samples import Samples
from weakshot.data_pipes.storage.locations import Location
from weakshot.jobs.job import Job

THUMBNAIL = 96
MOST_PER_END = 8
MOST_THUMBNAILS = 4000
MOST_SKIPPED = 100
BINS = 20


def write_report(path: Location, job: Job, scores: Samples, metrics: Mapping[str, Any]) -> None:
    templates = Environment(
        loader=PackageLoader("weakshot.jobs", "."), autoescape=True, undefined=StrictUndefined
    )
    page = templates.get_template("report.html").render(
        config=job.config,
        has_images=job.backbone is not None,
        metrics=metrics,
        classes=_class_sheets(job, scores),
        skipped=job.skipped[:MOST_SKIPPED],
    )
    write_text(path, page)


def _class_sheets(job: Job, scores: Samples) -> list[dict[str, Any]]:
    web = job.sets["web"]
    reader = ShardReader(web, blocks=False) if isinstance(web, Manifest) else None
    places = web.rows_of(scores)
    values, labels = scores.column("score"), scores.labels(scores.classes)
    per_end = max(1, min(MOST_PER_END, MOST_THUMBNAILS // (2 * len(scores.classes))))

    path_columns = ("input", "source") if len(job.config.web) > 1 else ("source",)

    def pictures(rows: np.ndarray) -> list[dict[str, Any]]:
        return [
            {
                "source": "/".join(scores.table[name][row].as_py() for name in path_columns),
                "score": values[row],
                "uri": reader and _thumbnail(reader.read(places[[row]])[0]),
            }
            for row in rows.tolist()
        ]

    sheets = []
    by_class = np.split(np.lexsort((-values, labels)), np.cumsum(np.bincount(labels))[:-1])
    for name, rows in zip(scores.classes, by_class, strict=True):
        best = min(per_end, (len(rows) + 1) // 2)
        counts = np.histogram(values[rows], BINS, (0, 1))[0]
        sheets.append(
            {
                "name": name,
                "count": len(rows),
                "histogram": (counts / counts.max()).round(2).tolist(),
                "highest": pictures(rows[:best]),
                "lowest": pictures(rows[best:][::-1][:per_end]),
            }
        )
    return sheets


def _thumbnail(data: np.ndarray) -> str:
    buffer = io.BytesIO()
    with Image.open(io.BytesIO(data.tobytes())) as image:
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(buffer, "JPEG", quality=70, optimize=True, icc_profile=None, comment=b"")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
