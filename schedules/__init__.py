"""How the operators run: one schedule for CUDA and one for the CPU, written in the layer that `ir` provides."""
