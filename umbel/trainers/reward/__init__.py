"""The trainer of reward models."""
