"""The data that Umbel adds to a checkpoint, and resuming a run from it."""
