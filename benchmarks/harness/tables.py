"""Results in words and in Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from weakshot.benchmarks.harness.timing import OURS, Result

_EXTRAS = {"data_wait_percent": "{:.1f}% data wait", "efficiency_percent": "{:.0f}% efficiency"}


def speed_of(case: Result, side: str) -> str:
    """Format a side's median time or rate, with half the range of its turns as a share of it."""
    timing = case["sides"][side]
    seconds, spread = timing["seconds"], f"±{50 * timing['spread']:.0f}%"
    if images := timing.get("images", case["images"]):
        return f"{_figure(images / seconds)} images/s {spread}"
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    return f"{_figure(value)} {unit} {spread}"


def memory_of(side: Mapping[str, Any]) -> str:
    """Format a side's peak memory."""
    return f"{side['peak_bytes'] / 2**20:,.0f} MiB"


def ratio_of(case: Result) -> str:
    """Format the speed-up over the fastest peer, with whatever else the case measured."""
    extras = [form.format(case[key]) for key, form in _EXTRAS.items() if key in case]
    seconds = {name: side["seconds"] for name, side in case["sides"].items()}
    if tuned := seconds.get(f"{case['peer']}, with our malloc settings"):
        extras.append(f"{_figure(tuned / seconds[OURS])}× if the peer has our malloc settings")
    if packing := seconds.get("packing"):
        first = seconds[case["peer"]] / (packing + seconds[OURS])
        extras.append(f"{_figure(first)}× for one epoch with the packing")
    return ", ".join([f"{_figure(case['ratio'])}×", *extras]) if case["ratio"] else "no peer"


def share_of(case: Result) -> str:
    """Format our speed as a share of the case's ceiling."""
    return f"{100 * case['ceiling']['share']:.0f}%"


def lines_of(case: Result) -> str:
    """Format a whole case for the terminal."""
    lines = [": ".join(filter(None, (case["name"], case["size"])))]
    width = max(map(len, case["sides"]))
    for name, side in case["sides"].items():
        lines.append(f"  {name:{width}}{speed_of(case, name):>24}{memory_of(side):>12}")
    lines += [f"  Ratio to {case['peer']}: {ratio_of(case)}"] * bool(case["peer"])
    lines.append(f"  Share of the ceiling, {case['ceiling']['what']}: {share_of(case)}")
    return "\n".join(
        [*lines, "  {what}: {error:.2g}, of {limit:g} allowed\n".format(**case["check"])]
    )


def _figure(value: float) -> str:
    """Three digits, with no exponent."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    """Yield the lines of a Markdown table."""
    yield from ("| " + " | ".join(header) + " |", "|---" * len(header) + "|")
    yield from ("| " + " | ".join(map(str, row)) + " |" for row in rows)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready, since one may take minutes."""
    for line in chain(table_lines(header, rows), [""]):
        print(line, flush=True)
