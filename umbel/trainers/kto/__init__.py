"""Learning from completions that are marked desirable or undesirable."""
