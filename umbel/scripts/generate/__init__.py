"""`umbel generate`, which samples completions into a dataset."""
