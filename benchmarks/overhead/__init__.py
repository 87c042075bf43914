"""The time and memory that Umbel spends outside the model, and how they grow with the size of a run."""
