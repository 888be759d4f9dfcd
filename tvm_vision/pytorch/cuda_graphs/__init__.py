"""Running a function of PyTorch layers and our operators as CUDA graphs, from any thread and on any stream."""

from .capture import Tensors
from .graphs import Graphs

__all__ = ["Graphs", "Tensors"]
