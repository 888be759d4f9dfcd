"""Our steps in the hooks of Ultralytics' predictor. Its own loop loads sources, runs callbacks, logs and saves.

Only the layers are in a CUDA graph, so frames of any size and any thresholds share it. NMS is launched while the layers
run, and the host then waits for the counts. The GPU is idle until the graph's launch, so a call that repeats the last
one with new frames does all it can after that.
"""

import functools
import operator
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils.ops import convert_torch2numpy_batch

from tvm_vision.families import Layout, Selection
from tvm_vision.runtime.place import Array, ArrayPlace
from tvm_vision.runtime.places import place_of

from ..cuda_graphs import Graphs, Tensors
from .frames import as_source, frames_of, paths_of
from .geometry import Size, rectangular_input, way_back
from .inputs import Letterboxing, preprocessing
from .results import Selected, add_masks, drop_empty_masks, padded_results, trim
from .rows import class_numbers, named_outputs, select_rows

_HOST = torch.device("cpu")
_EVENTS = [f"on_predict_{event}" for event in ("start", "batch_start", "postprocess_end", "batch_end", "end")]
_LOOP_SETTINGS = "verbose", "save", "save_txt", "save_crop", "show", "embed", "visualize"
"""With any of these, the loop does more than the three steps."""
_WAYS_BACK = 8
_COMPARABLE = type(None), bool, int, float, str, list, tuple, torch.device


class _Repeat(NamedTuple):
    """What a finished call without the loop leaves for one with frames of the same shapes."""

    shapes: list[Any]
    letterbox: Callable[[list[Array]], torch.Tensor]
    graphs: Graphs | None
    """Those whose last replay was that call's."""


class Predictor(DetectionPredictor):
    device: torch.device
    request: Any = None
    """What the model was last called with."""
    settings: dict[str, Any]
    """What Ultralytics made of that."""
    _idle_callbacks: list[list[Any]] | None = None
    """Its callbacks, if the loop has run with those settings and had nothing to do but the three steps."""
    _repeat: _Repeat | None = None

    def __init__(self, task: str, max_graphs: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.done_warmup = True  # That would warm up Ultralytics' NMS.
        self.settings = dict(vars(self.args))
        self._task = task
        self._graphs = Graphs(max_graphs) if max_graphs else None

    def remember(self, request: list[tuple[str, type, Any]]) -> None:
        """The present settings are those for a request. The caller may go on to change its lists."""
        is_comparable = all(isinstance(value, _COMPARABLE) for *_, value in request)
        self.request = [(name, kind, _own(value)) for name, kind, value in request] if is_comparable else None
        self.settings = {name: _own(value) for name, value in vars(self.args).items()}
        self.args.__dict__.update(self.settings)
        self._idle_callbacks = self._repeat = None

    def setup_model(self, model: Any, verbose: bool = True) -> None:
        """It keeps what each call needs of the backend, whose attributes are slow to read."""
        super().setup_model(model, verbose)
        backend = self.model
        self._device = self.device
        self._place = place_of(torch.empty(0, device=self.device), "device")
        self._dtype = "float16" if backend.fp16 else "float32"
        self._channels = backend.channels
        self._takes_frames = backend.channels in (1, 3)
        self._stride = backend.stride
        self._ways_back = functools.lru_cache(_WAYS_BACK)(functools.partial(_way_back_at, self._place))
        self._takes_any_size = backend.format == "pt" or (backend.dynamic and backend.format != "imx")
        self._layout = Layout("nms-free" if backend.end2end else "yolov8", self._task, len(backend.names))
        if self._task == "pose":
            self._layout = self._layout._replace(keypoint_shape=tuple(backend.kpt_shape))
        self._network = functools.partial(_run, backend, self._task)
        self._layers = [backend.model] if self._graphs is not None else []
        if self.device.type == "cuda":
            backend.prefetch = True  # `setup_source` hides the device, by which the loop would decide this.

    def setup_source(self, source: Any, stride: int | None = None) -> None:
        """The loop makes its timers next. For a GPU they would synchronize the whole device six times in each batch,
        which takes time and invalidates another thread's capture. So they are shown the host, until the first callback.
        """
        if self._graphs is not None and self._device.type != "cuda":
            raise ValueError(f"device: expected a CUDA device with cuda_graph, got {self._device}")
        super().setup_source(as_source(source, self._channels), stride or self._stride)
        self.device = _HOST
        self._repeat = None
        callbacks = [list(self.callbacks.get(event, ())) for event in _EVENTS]
        is_busy = any(getattr(self.args, name) for name in _LOOP_SETTINGS) or not all(map(_are_built_in, callbacks))
        is_remembered = all(map(operator.is_, vars(self.args).values(), self.settings.values()))
        self._idle_callbacks = callbacks if is_remembered and not is_busy else None

    def run_callbacks(self, event: str) -> None:
        self.device = self._device
        super().run_callbacks(event)

    def without_loop(self, source: Any) -> list[Results] | None:
        """The results for frames in memory, or None if they need the loop. The GPU would be idle at both its ends."""
        start = time.perf_counter()
        is_idle = list(map(self.callbacks.get, _EVENTS)) == self._idle_callbacks
        if not (is_idle and self._takes_frames and (frames := frames_of(source, self._channels))):
            return None
        shapes = [frame.shape for frame in frames]
        repeat = self._repeat if self._repeat and self._repeat.shapes == shapes else None
        self._repeat = None
        pixels = repeat.letterbox(frames) if repeat else self._letterboxing(frames)(frames)
        launch = time.perf_counter()
        outputs = repeat.graphs.repeat((pixels,), self._layers) if repeat and repeat.graphs else None
        with torch.inference_mode():
            outputs = outputs or self._outputs(pixels)
            self.batch = paths_of(frames), frames, [""] * len(frames)
            selected = self._select(pixels, self.args.iou, **outputs)
            self.results = results = padded_results(frames, self.batch[0], self.model.names, selected, self._layout)
            graphs = self._graphs if self._uses_graphs() else None
            repeat = repeat or _Repeat(shapes, self._letterboxing(frames).prepared(len(frames)), graphs)
            counts = selected.rows.count.tolist()
            arrival = time.perf_counter()
            self._finish(results, selected, counts)
        self._repeat = repeat
        share = 1000 / len(frames)
        self.speed = {
            "preprocess": (launch - start) * share,
            "inference": (arrival - launch) * share,
            "postprocess": (time.perf_counter() - arrival) * share,
        }
        for result in results:
            result.speed = self.speed.copy()
        return results

    def preprocess(self, im: Any) -> torch.Tensor:
        """Tensors are inputs already. Float and multispectral images are not ones that `letterbox` takes."""
        if isinstance(im, torch.Tensor) or not self._takes_frames or any(map(_is_float, im)):
            return super().preprocess(im)
        return self._letterboxing(im)(im)

    def inference(self, im: torch.Tensor) -> Any:
        """With NMS, and it synchronizes, so that the time it takes is the GPU's."""
        if self.args.embed:
            return super().inference(im)
        selected = self._select(im, self.args.iou, **self._outputs(im))
        self._synchronize()
        return selected

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, iou: float | None = None) -> list[Results]:
        """`preds` is what `inference` returned, or the network's output."""
        if not isinstance(preds, Selected):
            preds = self._select(img, self.args.iou if iou is None else iou, **named_outputs(preds, self._task))
        if isinstance(orig_imgs, torch.Tensor):
            orig_imgs = convert_torch2numpy_batch(orig_imgs)[..., ::-1]
        results = padded_results(orig_imgs, self.batch[0], self.model.names, preds, self._layout)
        self._finish(results, preds, preds.rows.count.tolist())
        return results

    def _letterboxing(self, images: list[Array]) -> Letterboxing:
        input_wh = self.imgsz[1], self.imgsz[0]
        is_filled = False
        if self.args.rect and self._takes_any_size and len(sizes := set(map(_size, images))) == 1:
            input_wh, is_filled = rectangular_input(sizes.pop(), input_wh, self._stride)
        return Letterboxing(input_wh, preprocessing(self._channels, is_filled), self._place, self._dtype)

    def _outputs(self, pixels: torch.Tensor) -> Tensors:
        self._repeat = None
        if self._graphs is None or not self._uses_graphs():
            return named_outputs(super().inference(pixels), self._task)
        return self._graphs.run(None, self._network, (pixels,), self._layers)

    def _uses_graphs(self) -> bool:
        return self._graphs is not None and not (self.args.augment or self.args.visualize or self._tracks_by_features())

    def _tracks_by_features(self) -> bool:
        """A tracker's re-identification reads the head's inputs through a hook, which a graph would not run."""
        return self.args.mode == "track" and bool(self._layers[0].model[-1]._forward_pre_hooks)

    def _select(
        self, pixels: torch.Tensor, iou: float, output: torch.Tensor, prototypes: torch.Tensor | None = None
    ) -> Selected:
        args = self.args
        selection = Selection(args.conf, args.max_det, class_numbers(args.classes), iou, False, args.agnostic_nms)
        rows = select_rows(output, self._layout, selection)
        input_wh = pixels.shape[3], pixels.shape[2]
        images = self.batch[1]
        sizes = (input_wh,) * len(images) if isinstance(images, torch.Tensor) else tuple(map(_size, images))
        pad, gain, low, high = self._ways_back(self._layout, rows.table.shape[2], input_wh, sizes)
        return Selected(output, prototypes, input_wh, rows, (rows.table - pad).div_(gain).clamp_(low, high).unbind())

    def _finish(self, results: list[Results], selected: Selected, counts: list[int]) -> None:
        for result, count in zip(results, counts, strict=True):
            trim(result, count)
        if self._task == "segment":
            for number, result in enumerate(results):
                add_masks(result, selected, number, self.args.retina_masks)
        if self.args.mode == "track" and (features := getattr(self, "_feats", None)) is not None:
            indices = [row[:count].long() for row, count in zip(selected.rows.indices, counts, strict=True)]
            for result, vectors in zip(results, self.get_obj_feats(features, indices), strict=True):
                result.feats = vectors
        elif self._task == "segment":
            for result in results:
                drop_empty_masks(result)
        if self._task == "segment":
            self._synchronize()  # Results may be read on any stream.

    def _synchronize(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _run(backend: Any, task: str, pixels: torch.Tensor) -> Tensors:
    return named_outputs(backend(pixels), task)


def _own(value: Any) -> Any:
    return value.copy() if type(value) is list else value


def _way_back_at(place: ArrayPlace, *geometry: Any) -> tuple[torch.Tensor, ...]:
    return place.send(way_back(*geometry)).unbind()


def _are_built_in(callbacks: list[Any]) -> bool:
    """Those do nothing, or send analytics."""
    return all(str(getattr(callback, "__module__", "")).startswith("ultralytics.utils.") for callback in callbacks)


def _size(image: Array) -> Size:
    shape = image.shape
    return shape[1], shape[0]


def _is_float(image: Array) -> bool:
    return isinstance(image, np.ndarray) and image.dtype != np.uint8
