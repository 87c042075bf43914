"""Running an unmodified causal language model with each prompt computed once. Scoring and generation share this."""
