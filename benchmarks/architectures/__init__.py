"""A correctness check of training and sampling on every model type in transformers."""
