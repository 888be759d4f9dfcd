"""What cascades and HOG share: integral images, grids of windows, and grouping."""
