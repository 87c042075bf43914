"""Seeing a run: its files, and the tables, page and model card that are made from them. Nothing here needs torch."""

from umbel.report.files import read_completions, read_metrics
from umbel.report.page import write_report
from umbel.report.record import read_record

__all__ = ["read_completions", "read_metrics", "read_record", "write_report"]
