"""report.html: a view of the run in which to review it, in one file that needs no network.

- `page.py`: filling the template, page.html, with page.css and page.js.
- `marking.html`, `marking.js`, `theme.css`: marking images, which the review app shares.
- `sheets.py`, `thumbnails.py`: choosing the pictures, and shrinking them.
- `charts.py`: the histograms, curves and bars.
"""

from weakshot.jobs.report.page import write_report

__all__ = ["write_report"]
