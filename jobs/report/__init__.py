"""report.html: a view of the run in which to review it, in one file that needs no network.

- `page.py`: filling the template, page.html, with page.css and page.js.
- `sheets.py`: choosing the pictures, and making their thumbnails.
- `charts.py`: the histograms, curves and bars.
"""

from weakshot.jobs.report.page import write_report

__all__ = ["write_report"]
