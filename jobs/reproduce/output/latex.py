"""A table for LaTeX, which needs the packages booktabs and graphicx."""

import re
from collections.abc import Sequence

from weakshot.jobs.output.display import inert

_SPECIAL = {mark: f"\\{mark}" for mark in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After a line break, a bracket or a star would be its argument.
    "*": "{*}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "α": r"$\alpha$",
    "β": r"$\beta$",
    "λ": r"$\lambda$",
}


def latex_table(header: Sequence[str], rows: Sequence[Sequence[str]], caption: str) -> str:
    """Return a `table` environment. Every cell and the caption are taken as plain text."""

    def line(cells: Sequence[str]) -> str:
        return "    " + " & ".join(map(_text, cells)) + r" \\"

    return "\n".join(
        [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{_text(caption)}}}",
            # Five columns, each beside its published one, are twice as wide as a page.
            r"  \resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"  \begin{{tabular}}{{l{'r' * (len(header) - 1)}}}",
            r"    \toprule",
            line(header),
            r"    \midrule",
            *map(line, rows),
            r"    \bottomrule",
            r"  \end{tabular}}",
            r"\end{table}",
            "",
        ]
    )


def _text(text: str) -> str:
    plain = inert(" ".join(text.split()))
    # Two hyphens would be set as a dash, which spoils a flag such as --quick.
    return re.sub(r"-(?=-)", "-{}", "".join(_SPECIAL.get(mark, mark) for mark in plain))
