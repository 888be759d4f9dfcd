from tvm_vision.pytorch.acceleration import accelerate

__all__ = ["accelerate"]
