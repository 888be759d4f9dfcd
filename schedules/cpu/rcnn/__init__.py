"""Two-stage and dense detectors: proposals, heads, RoIAlign, masks and keypoints."""
