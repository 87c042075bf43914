"""TRL's callbacks, for Umbel's trainers."""
