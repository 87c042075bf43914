"""`Rollouts` and `Prompts`: from the rows of a data set to groups of rewarded samples."""
