"""The base of all trainers, which does not sample or compute rewards."""
