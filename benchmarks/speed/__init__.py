"""The step time and peak memory of Umbel and TRL on small pretrained models, by default on a CPU."""
