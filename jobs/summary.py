"""The lines that a finished run prints."""

from weakshot.jobs.run import Run


def summarise(run: Run) -> str:
    metrics, lines = run.metrics, []
    for title, part in (("Validation", metrics.get("val", {})), ("Test", metrics)):
        if "top1" in part:
            groups = [
                f", {g} {part[f'{g}_top1']:.1f}%" for g in ("base", "novel") if f"{g}_top1" in part
            ]
            lines.append(
                f"{title} top-1 {part['top1']:.1f}%{''.join(groups)}; top-5 {part['top5']:.1f}% "
                f"({part['images']:,} images)"
            )
    for group, kinds in metrics.get("pairs", {}).items():
        figures = ", ".join(f"{name} {value:.1f}" for name, value in kinds["similar"].items())
        lines.append(f"SimNet on similar pairs of {group} classes: {figures}")
    outputs = (("Report", "report.html"), ("Scores", "scores.parquet"), ("Model", "model"))
    return "\n".join([*lines, *(f"{title + ':':8}{run.out / name}" for title, name in outputs)])
