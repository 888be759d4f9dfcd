"""Non-maximum suppression (NMS): greedy, soft and per class."""
