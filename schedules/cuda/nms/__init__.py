"""Non-maximum suppression (NMS) on CUDA: greedy, per class and soft."""
