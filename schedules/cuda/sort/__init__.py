"""Segmented sort and top-k. `dispatch` picks the algorithm."""
