"""Writing a model to a folder or to the Hub. Checkpoints, `save_model`, `push_to_hub` and `umbel merge` all use it."""
