"""Differential tests of multi-turn episodes with tools and environments."""
