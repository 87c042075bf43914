"""The `umbel eval` command. Its entry point is `run.run_evaluation`."""
