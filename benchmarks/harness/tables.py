"""Results in words and in Markdown."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

from weakshot.benchmarks.harness.timing import OURS, Result

DEFAULTS = f"{OURS}, all defaults"
WITH_OUR_NETWORK = ", with our network"
_QUALITY = {"top1": "top-1 {:.1f}", "auroc": "AUROC {:.3f}", "f1": "F1 {:.3f}"}
_EXTRAS = {"data_wait_percent": "{:.1f}% data wait", "efficiency_percent": "{:.0f}% efficiency"}


def speed_of(case: Result, side: str) -> str:
    """Format a side's median time or rate, with half the range of its turns as a share of it."""
    timing = case["sides"][side]
    seconds, spread = timing["seconds"], f"±{50 * timing['spread']:.0f}%"
    if images := timing.get("images", case["images"]):
        return f"{_figure(images / seconds)} images/s {spread}"
    value, unit = (seconds, "s") if seconds >= 1 else (1e3 * seconds, "ms")
    return f"{_figure(value)} {unit}" + f" {spread}" * (len(timing["turns"]) > 1)


def quality_of(side: Mapping[str, Any]) -> str:
    """Format how good a side's results were, if that was measured."""
    return ", ".join(_QUALITY[key].format(v) for key, v in side.get("quality", {}).items())


def stages_of(side: Mapping[str, Any]) -> str:
    """Format a side's time by stage, longest first, leaving out those under half a second."""
    stages = sorted(side.get("stages", {}).items(), key=lambda item: -item[1])
    return ", ".join(f"{title} {seconds:.0f} s" for title, seconds in stages if seconds > 0.5)


def memory_of(side: Mapping[str, Any]) -> str:
    """Format a side's peak memory."""
    return f"{side['peak_bytes'] / 2**20:,.0f} MiB" if side["peak_bytes"] is not None else ""


def ratio_of(case: Result) -> str:
    """Format the speed-up over the fastest peer, with whatever else the case measured."""
    extras = [form.format(case[key]) for key, form in _EXTRAS.items() if key in case]
    seconds = {name: side["seconds"] for name, side in case["sides"].items()}
    if tuned := seconds.get(f"{case['peer']}, with our malloc settings"):
        extras.append(f"{_figure(tuned / seconds[OURS])}× if the peer has our malloc settings")
    for name in (name for name in seconds if name.endswith(WITH_OUR_NETWORK)):
        extras.append(f"{_figure(seconds[name] / seconds[OURS])}× if the peer has our network")
    if defaults := case["peer"] and seconds.get(DEFAULTS):
        extras.append(f"{_figure(seconds[case['peer']] / defaults)}× with the text model too")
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
        lines += [f"    {text}" for text in (quality_of(side), stages_of(side)) if text]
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
