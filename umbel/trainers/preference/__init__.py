"""The code that DPO and KTO share to compare whole completions with a reference model."""
