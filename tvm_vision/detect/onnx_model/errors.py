"""The error on which a command goes on with the CPU."""

from tvm_vision.compiler.tools import BuildError


class ProviderError(BuildError):
    """onnxruntime cannot use the GPU. The message says what to install."""
