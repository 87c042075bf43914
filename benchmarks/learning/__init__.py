"""Short training runs that measure how well each algorithm and option learns."""
