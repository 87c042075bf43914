"""The step time and peak memory of Umbel and TRL on one GPU, with full-size models of random weights."""
