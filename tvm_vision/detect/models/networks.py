"""What a `Detector` needs of its network, and that for a callable and for a PyTorch module."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tvm_vision.families import Preprocessing
from tvm_vision.runtime.place import Array, ArrayPlace, dtype_name
from tvm_vision.runtime.places import place_of

_NAMED_OUTPUTS = (
    ("logits", "pred_boxes"),
    ("pred_logits", "pred_boxes"),
    ("labels", "dets"),
    ("boxes", "scores", "labels"),
    ("boxes", "scores"),
)
"""Those of transformers, of the original DETRs, of RF-DETR and of others, in the order that decoding takes them."""


class Network:
    """A callable that takes the kind of array that the images are."""

    def __init__(self, function: Callable[[Array], Any], dtype: str | None = None) -> None:
        self._function = function
        self._dtype = dtype

    def batch(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds all the work on one batch. The outputs need not outlive it."""
        return contextlib.nullcontext()

    def input_kind(self, image: Array) -> tuple[ArrayPlace, str]:
        """Where the input has to be, and its type."""
        return place_of(image, "image"), self._dtype or "float32"

    def borrowed(self, image: Array) -> Array:
        """The image, as an array of the input's kind if that needs no copy."""
        return image

    def fitted(self, preprocessing: Preprocessing) -> Preprocessing:
        """With the channels that the network takes, where those are known."""
        return preprocessing

    def outputs(self, pixels: Array, family: str, task: str) -> list[Array]:
        """Those to decode."""
        return _outputs_of(self(pixels), family, task)

    def __call__(self, pixels: Array) -> Any:
        return self._function(pixels)


class _Module(Network):
    """It gets tensors of its own device and type, and runs in evaluation mode without gradients."""

    def __init__(self, module: Any, dtype: str | None) -> None:
        super().__init__(module, dtype)
        self._module = module
        self._torch = sys.modules["torch"]
        self._lock = threading.Lock()

    def input_kind(self, image: Array) -> tuple[ArrayPlace, str]:
        tensors = itertools.chain(self._module.parameters(), self._module.buffers())
        if (weight := next((tensor for tensor in tensors if tensor.is_floating_point()), None)) is not None:
            return place_of(weight, "network"), self._dtype or dtype_name(weight.dtype)
        gpu = place_of(image, "image").gpu
        return super().input_kind(self._torch.empty(0, device="cpu" if gpu is None else f"cuda:{gpu}"))

    def __call__(self, pixels: Array) -> Any:
        with self._lock, self._torch.no_grad(), self._evaluating():
            return self._module(pixels)

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """In training mode, batch normalization would give other detections and change the module."""
        is_training = getattr(self._module, "training", False)
        layers = [layer for layer in self._module.modules() if layer.training] if is_training else []
        try:
            for layer in layers:
                layer.training = False
            yield
        finally:
            for layer in layers:
                layer.training = True


def as_network(network: Any, dtype: str | None) -> Network:
    if isinstance(network, Network):
        return network
    if not callable(network):
        raise TypeError(f"network: expected a callable, such as a torch.nn.Module, got {type(network).__name__}")
    torch = sys.modules.get("torch")
    return _Module(network, dtype) if torch and isinstance(network, torch.nn.Module) else Network(network, dtype)


def known_names(names: Any) -> Sequence[str]:
    """Among the names of a network's outputs, those to decode. It is empty if they follow no known convention."""
    return next((known for known in _NAMED_OUTPUTS if all(name in names for name in known)), ())


def _outputs_of(result: Any, family: str, task: str) -> list[Array]:
    """The arrays to decode, among all that a network returns. Modules also return hidden states and raw heads."""
    if hasattr(result, "shape"):
        return [result]
    named = result._asdict() if hasattr(result, "_asdict") else result
    named = named if isinstance(named, Mapping) else getattr(named, "__dict__", {})
    if known := known_names(named):
        return [named[name] for name in known]
    if not (levels := list(_arrays_by_depth(result))):
        raise TypeError(f"network: expected it to return arrays, got {type(result).__name__}")
    if task == "segment":
        prototypes = (array for level in levels for array in level if len(array.shape) == 4)
        return [levels[0][0], *itertools.islice(prototypes, 1)]
    return levels[0][: 2 if family in ("detr", "rt-detr", "boxes-scores") else 1]


def _arrays_by_depth(result: Any) -> Iterator[list[Array]]:
    """The arrays at each depth of nested lists and mappings, where there are any."""
    level = [result]
    while level:
        if arrays := [value for value in level if hasattr(value, "shape")]:
            yield arrays
        level = [value.values() if isinstance(value, Mapping) else value for value in level if _is_nest(value)]
        level = list(itertools.chain.from_iterable(level))


def _is_nest(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple)
