"""KTO, which learns from completions that are labeled desirable or undesirable."""
