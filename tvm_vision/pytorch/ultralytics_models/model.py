"""The `YOLO` that `accelerate` returns."""

import copy
import functools
import threading
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from ultralytics import YOLO

from .predictor import Predictor
from .validators import VALIDATORS


class AcceleratedYOLO(YOLO):
    """A copy of a model, with its settings and callbacks. With `max_graphs` of 0, there are no CUDA graphs."""

    def __init__(self, model: YOLO, max_graphs: int) -> None:
        if type(model) not in (YOLO, AcceleratedYOLO):
            raise TypeError(f"model: of Ultralytics' models, expected a YOLO, got a {type(model).__name__}")
        if model.task not in VALIDATORS:
            raise ValueError(f"model: expected one of the tasks {', '.join(VALIDATORS)}, got {model.task!r}")
        if max_graphs and not isinstance(model.model, torch.nn.Module):
            raise ValueError(f"cuda_graph: expected a PyTorch model, got the export {model.model}")
        self.__setstate__(copy.deepcopy(_lasting_state(model) | {"callbacks": None}))
        self.callbacks = defaultdict(list, {event: list(listed) for event, listed in model.callbacks.items()})
        self._max_graphs = max_graphs

    def __getstate__(self) -> dict[str, Any]:
        return _lasting_state(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._turn = _Turn()

    @property
    def task_map(self) -> dict[str, dict[str, Any]]:
        predictor = functools.partial(Predictor, self.task, self._max_graphs)
        return {self.task: super().task_map[self.task] | {"predictor": predictor, "validator": VALIDATORS[self.task]}}

    def predict(self, source: Any = None, stream: bool = False, predictor: Any = None, **kwargs: Any) -> Any:
        """As `YOLO.predict`. A source may also be uint8 BGR frames on the GPU: [H, W, 3], [B, H, W, 3], or a list."""
        if predictor is not None:
            raise ValueError("predictor: an accelerated model runs its own. Give yours to the original model")
        request = [(name, type(value), value) for name, value in (*self.overrides.items(), *kwargs.items())]
        with self._turn:
            if source is None or not self.predictor or self.predictor.request != request:
                results = super().predict(source, stream=True, **kwargs)
                self.predictor.remember(request)
            else:  # Ultralytics would validate over 100 settings again.
                vars(self.predictor.args).update(self.predictor.settings)
                if not stream and (found := self.predictor.without_loop(source)):
                    return found
                results = self.predictor.stream_inference(source)
            self.predictor.stream = stream
            return self._streamed(results, self.predictor, copy.copy(self.predictor.args)) if stream else list(results)

    def val(self, validator: Any = None, **kwargs: Any) -> Any:
        """As `YOLO.val`."""
        if validator is not None:
            raise ValueError("validator: an accelerated model runs its own. Give yours to the original model")
        with self._turn:
            return super().val(**kwargs)

    def _streamed(self, results: Iterator[Any], predictor: Predictor, settings: Any) -> Iterator[Any]:
        """Other calls may have come between this one and its first frame."""
        with self._turn:
            predictor.args = settings
            yield from results


def _lasting_state(model: YOLO) -> dict[str, Any]:
    """Without what earlier calls have left."""
    return vars(model) | dict.fromkeys(("predictor", "trainer", "metrics", "_turn"))


class _Turn:
    """A lock that raises an error where a thread would wait for itself. Any thread may release it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: threading.Thread | None = None

    def __enter__(self) -> None:
        thread = threading.current_thread()
        if self._holder is thread:
            raise RuntimeError(
                "the model is in the middle of another call in this thread. Finish or close its stream first, or "
                "accelerate a second copy"
            )
        self._lock.acquire()
        self._holder = thread

    def __exit__(self, *_: Any) -> None:
        self._holder = None
        self._lock.release()
