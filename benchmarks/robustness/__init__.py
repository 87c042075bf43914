"""Checks that runs survive termination signals, and that episodes work under real chat templates."""
