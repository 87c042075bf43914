"""Differential tests, which check that Umbel and TRL reach the same weights from the same inputs."""
