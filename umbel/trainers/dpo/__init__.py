"""Learning from pairs of a chosen completion and a rejected one."""
