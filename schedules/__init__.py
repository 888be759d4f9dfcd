"""How the operators run on CUDA and on the CPU: hand-written kernels in the IR builder, and a default `s_tir` rule.

A constant described as a heuristic was picked by hand, and no measurement of other values is on record. A field in a
config's `search_space` can be autotuned, and its H100 trials are in `tuning_logs`.
"""
