"""Small utilities that do not depend on any training algorithm."""
