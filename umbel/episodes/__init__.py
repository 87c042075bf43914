"""Multi-turn episodes with tools, environments and harnesses."""
