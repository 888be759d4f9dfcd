"""Viola-Jones cascades: detection, Haar features and decision stumps."""
