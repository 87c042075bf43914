"""Public environments: the tasks of reasoning-gym, and OpenEnv servers."""
