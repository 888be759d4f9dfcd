"""Non-maximum suppression: greedy, soft and per class."""
