"""Compiled operators inside Relay graphs. This needs a TVM that has Relay, 0.19 at the latest, and nothing of 0.27.

`tvm-vision compile` makes the operators, in another environment. `load` reads the folder that it wrote.
"""

import importlib.util

if importlib.util.find_spec("tvm.relay") is None:
    raise ImportError("tvm_vision.relay needs a TVM that has Relay, 0.19 at the latest: with this one, use .relax")

from .library import Library, load
from .replace import UseVisionOps

__all__ = ["Library", "UseVisionOps", "load"]
