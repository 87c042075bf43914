"""Episodes of several turns: tools, environments and harnesses."""
