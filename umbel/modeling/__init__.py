"""Fast paths for unmodified language models, and their start-up checks. Both scoring and generation use them."""
