"""What is recorded of each stage: its rate, its wait for data and its peak memory."""

import time
from collections.abc import Mapping
from typing import Any

from weakshot.distributed.memory import Peak
from weakshot.distributed.place import Event


class StageMeter:
    def __init__(self, images: int) -> None:
        self._images, self._began = images, time.monotonic()
        self._waited = self._spent = 0.0
        self._peak = Peak()

    def add(self, event: Event) -> None:
        self._images -= event.images if event.earlier else 0
        self._waited += event.waited
        self._spent += event.spent
        self._peak.include(event.peak or Peak())

    def read(self) -> dict[str, float]:
        seconds = time.monotonic() - self._began
        figures = {
            "seconds": seconds,
            "images": self._images,
            "images_per_second": self._images / seconds,
            "peak_memory_gib": self._peak.host / 2**30,
        }
        if self._peak.gpu:
            figures["peak_gpu_memory_gib"] = self._peak.gpu / 2**30
        if self._spent:
            figures["data_wait_percent"] = 100 * self._waited / self._spent
        return figures


def describe(figures: Mapping[str, Any]) -> str:
    forms = {
        "seconds": "{:.1f} s",
        "images_per_second": "{:,.0f} images/s" if figures["images"] else "",
        "data_wait_percent": "{:.0f}% data wait",
        "peak_memory_gib": "{:.1f} GiB",
        "peak_gpu_memory_gib": "{:.1f} GiB on the GPU",
    }
    return ", ".join(form.format(figures[k]) for k, form in forms.items() if form and k in figures)
