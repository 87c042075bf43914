"""From users' files to rows, and from rows to token ids."""

from umbel.data.columns import Columns, Row
from umbel.data.files import SUFFIXES, read_rows

__all__ = ["SUFFIXES", "Columns", "Row", "read_rows"]
