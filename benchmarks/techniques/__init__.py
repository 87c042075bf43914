"""The time and memory that each of Umbel's optimizations and generation backends saves or costs."""
