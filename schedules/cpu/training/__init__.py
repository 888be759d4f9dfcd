"""Training: assigning targets to anchors, and the backward pass of RoIAlign."""
