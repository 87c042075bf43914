"""Umbel's own sampler: one engine for every device, over a paged cache."""
