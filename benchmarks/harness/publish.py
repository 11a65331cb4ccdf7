"""Make the docs' speed tables and plot from the stored results: `make speed-docs`."""

import math
import re
import sys
from collections.abc import Iterable
from html import escape
from pathlib import Path

from weakshot.benchmarks.harness import GROUPS
from weakshot.benchmarks.harness.measure import RESULTS_VERSION, Record
from weakshot.benchmarks.harness.tables import (
    memory_of,
    quality_of,
    ratio_of,
    share_of,
    speed_of,
    stages_of,
    table_lines,
)
from weakshot.benchmarks.harness.timing import Result
from weakshot.data_pipes.storage.files import read_json

MISSING = "not measured"
_GENERATED = re.compile(r"(?s)(?<=<!-- results -->\n).*(?=<!-- end -->)")
_COLOURS = {"CPU": "#3b6ea5", "GPU": "#4c9a52"}
Cases = dict[str, dict[str, Result]]
"""By device, then by name."""


def pages(results: Path, page: Path) -> dict[Path, str]:
    """Return, by path, what the page and its plot should hold, given the folder of `results`."""
    records = [read_json(file, RESULTS_VERSION) for file in sorted(results.glob("*.json"))]
    records = [record for record in records if not record["quick"]]
    cases: Cases = {device: {} for device in _COLOURS}
    found = [(case, _device(record)) for record in records for case in record["cases"]]
    for case, device in sorted(found, key=lambda pair: GROUPS.index(pair[0]["group"])):
        cases[device][case["name"]] = case
    parts = [_overview(cases)]
    for device, measured in cases.items():
        if measured:
            machines = _machines(r for r in records if _device(r) == device)
            parts += [f"#### On the {device}", machines, _details(measured.values())]
    text = _GENERATED.sub(lambda _: "\n\n".join(parts) + "\n", page.read_text(encoding="utf-8"))
    return {page: text, page.with_suffix(".svg"): _plot(cases)}


def _device(record: Record) -> str:
    return "GPU" if record["machine"]["gpu"] else "CPU"


def _machines(records: Iterable[Record]) -> str:
    """Which groups were measured on which hardware."""
    groups: dict[str, dict[str, None]] = {}
    for record in records:
        about = record["machine"]
        threads = f"{about['cores']} thread{'s' * (about['cores'] > 1)} a process"
        cores = f"{about['cpu']}, with {about['vectors']} and {threads}"
        measured = groups.setdefault(" and ".join(filter(None, (about["gpu"], cores))), {})
        measured |= {f"`{case['group']}`": None for case in record["cases"]}
    return "\n".join(f"- {', '.join(group)}: {machine}." for machine, group in groups.items())


def _overview(cases: Cases) -> str:
    rows = []
    for name in cases["CPU"] | cases["GPU"]:
        rows.append([name])
        for case in (measured.get(name) for measured in cases.values()):
            rows[-1] += [ratio_of(case), share_of(case)] if case else [MISSING, ""]
    header = [title for device in cases for title in (f"{device}: ratio", "Of the ceiling")]
    return "\n".join(table_lines(["Case", *header], rows))


def _details(cases: Iterable[Result]) -> str:
    rows, stages = [], []
    for case in cases:
        title = f"**{case['name']}**" + f": {case['size']}" * bool(case["size"])
        for name, side in case["sides"].items():
            marked = name + " (the peer)" * (name == case["peer"])
            speed = "; ".join(filter(None, (speed_of(case, name), quality_of(side))))
            rows.append([title, marked, speed, memory_of(side)])
            stages += [[name, stages_of(side)]] * ("stages" in side)
            title = ""
    lines = [*table_lines(["Case", "Side", "Median", "Memory"], rows)]
    lines += ["", *table_lines(["The whole job", "Its stages"], stages)] * bool(stages)
    return "\n".join(lines)


def _plot(cases: Cases) -> str:
    """A bar for each ratio, from 1 on a logarithmic axis."""
    bars = [
        (d, case) for d, measured in cases.items() for case in measured.values() if case["ratio"]
    ]
    height, shapes = 24 * len(bars) + 40, []

    def x(ratio: float) -> float:
        return round(380 + 125 * math.log10(ratio), 1)

    for tick in (1, 10, 100, 1000):
        shapes.append(f'<path d="M{x(tick)} 8V{height - 28}" stroke="#ccc"/>')
        shapes.append(f'<text x="{x(tick) - 8}" y="{height - 12}">{tick:,}×</text>')
    for row, (device, case) in enumerate(bars):
        y, end, name = 24 * row + 20, x(case["ratio"]), escape(f"{case['name']} ({device})")
        shapes += [
            f'<text x="370" y="{y + 4}" text-anchor="end">{name}</text>',
            f'<path d="M{x(1)} {y}H{end}" stroke="{_COLOURS[device]}" stroke-width="16"/>',
            f'<text x="{max(end, x(1)) + 6}" y="{y + 4}">{ratio_of(case).split(", ")[0]}</text>',
        ]
    start = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {height}" font-size="13" '
    start += 'font-family="sans-serif"><rect width="100%" height="100%" fill="#fff"/>'
    return "\n".join([start, *shapes, "</svg>\n"])


if __name__ == "__main__":
    for path, content in pages(*map(Path, sys.argv[1:])).items():
        path.write_text(content, encoding="utf-8")
