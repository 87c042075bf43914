"""Small tools with no knowledge of any algorithm."""
