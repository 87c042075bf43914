"""A run's log files, and the tables, HTML report and model card that are built from them. Nothing here needs torch."""

from umbel.report.files import read_completions, read_metrics
from umbel.report.page import write_report
from umbel.report.record import read_record

__all__ = ["read_completions", "read_metrics", "read_record", "write_report"]
