"""Reading users' data files into rows, and encoding rows as token ids."""

from umbel.data.columns import Columns, Row
from umbel.data.files import SUFFIXES, read_rows

__all__ = ["SUFFIXES", "Columns", "Row", "read_rows"]
