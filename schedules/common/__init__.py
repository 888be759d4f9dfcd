"""Steps that the CPU and CUDA programs share."""
