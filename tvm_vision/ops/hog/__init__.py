"""Histograms of oriented gradients, and detection with a linear SVM."""
