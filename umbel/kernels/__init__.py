"""Attention, the head and the draw of a token. Each device's version stands beside the plain one that is its oracle.

Files that end in `_triton` import Triton, which only a CUDA build of torch brings, so they are imported on demand.
"""
