import shutil
import subprocess

import pytest

from weakshot.jobs.reproduce.output.latex import latex_table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_a_wide_table_of_odd_names_compiles_and_fits_the_page(tmp_path):
    header = ["", *["k = 10", "Published"] * 5]
    rows = [[name, *["67.4 ± 2.1", "76.07"] * 5] for name in ("α × λ", r"[β] <b>|~^\end{table}")]
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
        + latex_table(header, rows, "--quick, 100% of #1 & a_b")
        + r"\end{document}",
        "utf-8",
    )
    command = ["pdflatex", "-interaction=nonstopmode", "paper.tex"]
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert ("(1 page" in log, "\n!" in log, "Overfull" in log) == (True, False, False), log
