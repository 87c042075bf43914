"""Direct preference optimization (DPO), which learns from pairs of chosen and rejected completions."""
