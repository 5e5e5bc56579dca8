"""A run's report, as one HTML file that needs no other. It begins with the result."""

from mtt.runs._report._page import report, report_in_time

__all__ = ["report", "report_in_time"]
