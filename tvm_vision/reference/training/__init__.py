"""Training: assigning targets to anchors, sampling, losses, and the backward pass of RoIAlign."""
