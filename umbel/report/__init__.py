"""Seeing a run: its files, and the tables, page and model card that are made from them. Nothing here needs torch."""
