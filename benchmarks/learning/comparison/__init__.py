"""A comparison of gradient filtering, sample reuse and importance weighting over several seeds."""
