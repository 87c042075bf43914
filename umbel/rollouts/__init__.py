"""`Prompts` and `Rollouts`, which turn the rows of a dataset into groups of rewarded samples."""
