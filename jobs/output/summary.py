"""The lines that a finished run prints."""

from weakshot.jobs.output.run_files import Run


def summarise(run: Run) -> str:
    """Format a run's accuracies, its issue counts and the paths of its main files."""
    metrics, lines = run.metrics, []
    for title, part in (("Validation", metrics.get("val", {})), ("Test", metrics)):
        if "top1" in part:
            groups = [
                f", {g} {part[f'{g}_top1']:.1f}%" for g in ("base", "novel") if f"{g}_top1" in part
            ]
            lines.append(
                f"{title} top-1 {part['top1']:.1f}%{''.join(groups)}; balanced "
                f"{part['balanced_top1']:.1f}%; top-5 {part['top5']:.1f}% "
                f"({part['images']:,} images)"
            )
    if estimate := metrics.get("estimate"):
        lines.append(
            "Estimated top-1 {top1:.0f}%, from {low:.0f} to {high:.0f} at 95% confidence "
            "({images:,} held-out clean images)".format(**estimate)
        )
    baselines = [(k, v) for k, v in metrics.get("baselines", {}).items() if k != "on"]
    if baselines:
        figures = ", ".join(f"{name.replace('_', ' ')} {top1:.1f}%" for name, top1 in baselines)
        lines.append(f"Baselines on frozen features: {figures}")
    if issues := metrics.get("issues"):
        lines.append("Web images: " + ", ".join(f"{n:,} {name}" for name, n in issues.items()))
    for group, kinds in metrics.get("pairs", {}).items():
        figures = ", ".join(f"{name} {value:.1f}" for name, value in kinds["similar"].items())
        lines.append(f"SimNet on similar pairs of {group} classes: {figures}")
    outputs = (("Report", "report.html"), ("Scores", "scores.parquet"), ("Model", "model"))
    return "\n".join([*lines, *(f"{title + ':':8}{run.out / name}" for title, name in outputs)])
