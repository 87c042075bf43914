"""The trainers and their configs. Nothing outside this package knows either."""
