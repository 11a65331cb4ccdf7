"""report.html: the run at a glance and a place to review it, in one file that needs no network."""

from weakshot.jobs.report.page import write_report

__all__ = ["write_report"]
