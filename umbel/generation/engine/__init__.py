"""Umbel's decoding engine: continuous batching over a paged KV cache, on any device."""
