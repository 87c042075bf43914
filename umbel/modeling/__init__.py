"""Running an unmodified language model on the fast paths, and proving them. Scoring and generation share this."""
