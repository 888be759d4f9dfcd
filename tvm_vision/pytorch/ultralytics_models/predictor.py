"""Our steps in the hooks of Ultralytics' predictor. Its own loop loads sources, runs callbacks, logs and saves.

Only the layers are in a CUDA graph, so frames of any size and any thresholds share it. NMS is launched while the layers
run, and a batch synchronizes once, for its counts.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from ultralytics.engine.results import Results
from ultralytics.models.yolo.detect import DetectionPredictor
from ultralytics.utils.ops import convert_torch2numpy_batch

from tvm_vision import families
from tvm_vision.families import Layout, Preprocessing, Selection
from tvm_vision.runtime.places import place_of

from ..cuda_graphs import Graphs, Tensors
from .frames import FrameResults, as_source
from .geometry import ROW_COLUMNS, Size, rectangular_input, way_back
from .masks import masks_of, without_padding
from .rows import Rows, class_numbers, named_outputs, select_rows

_HOST = torch.device("cpu")
_LISTED_IMAGES = 16
"""`letterbox` would compile another variant for a longer list."""


class _Selected(NamedTuple):
    output: torch.Tensor
    """Trackers take it from here, to suppress it again at another threshold."""
    prototypes: torch.Tensor | None
    rows: Rows
    image_rows: tuple[torch.Tensor, ...]
    """Each image's padded rows, in its own pixels."""
    counts: list[int]


class Predictor(DetectionPredictor):
    device: torch.device
    request: Any = None
    """What the model was last called with."""
    settings: dict[str, Any]
    """What Ultralytics made of that."""

    def __init__(self, task: str, max_graphs: int, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.done_warmup = True  # That would warm up Ultralytics' NMS.
        self._task = task
        self._graphs = Graphs(max_graphs) if max_graphs else None

    def setup_model(self, model: Any, verbose: bool = True) -> None:
        """It keeps what each call needs of the backend, whose attributes are slow to read."""
        super().setup_model(model, verbose)
        backend = self.model
        self._device = self.device
        self._place = place_of(torch.empty(0, device=self.device), "device")
        self._dtype = "float16" if backend.fp16 else "float32"
        self._channels = backend.channels
        self._stride = backend.stride
        self._takes_any_size = backend.format == "pt" or (backend.dynamic and backend.format != "imx")
        self._layout = Layout("nms-free" if backend.end2end else "yolov8", self._task, len(backend.names))
        if self._task == "pose":
            self._layout = self._layout._replace(keypoint_shape=tuple(backend.kpt_shape))
        self._network = functools.partial(_outputs, backend, self._task)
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

    def run_callbacks(self, event: str) -> None:
        self.device = self._device
        super().run_callbacks(event)

    def preprocess(self, im: Any) -> torch.Tensor:
        """Tensors are inputs already. Float and multispectral images are not ones that `letterbox` takes."""
        if isinstance(im, torch.Tensor) or self._channels not in (1, 3) or any(map(_is_float, im)):
            return super().preprocess(im)
        sizes = set(map(_size, im))
        input_wh = self.imgsz[1], self.imgsz[0]
        is_filled = False
        if len(sizes) == 1 and self.args.rect and self._takes_any_size:
            input_wh, is_filled = rectangular_input(sizes.pop(), input_wh, self._stride)
        how = _preprocessing(self._channels, is_filled)
        images = families.to_place(im, self._place, functools.partial(families.rows_read, input_wh, how))
        parts = [
            families.preprocess(images[start : start + _LISTED_IMAGES], input_wh, how, "bgr", self._dtype)
            for start in range(0, len(images), _LISTED_IMAGES)
        ]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def inference(self, im: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """With NMS, so that the time it takes is the GPU's."""
        if self.args.embed:
            return super().inference(im, *args, **kwargs)
        if self._graphs is None or self.args.augment or self.args.visualize or self._tracks_by_features():
            outputs = named_outputs(super().inference(im, *args, **kwargs), self._task)
        else:
            outputs = self._graphs.run(None, self._network, (im,), self._layers)
        return self._select(im, self.args.iou, **outputs)

    def postprocess(self, preds: Any, img: torch.Tensor, orig_imgs: Any, iou: float | None = None) -> list[Results]:
        """`preds` is what `inference` returned, or the network's output."""
        if not isinstance(preds, _Selected):
            preds = self._select(img, self.args.iou if iou is None else iou, **named_outputs(preds, self._task))
        if isinstance(orig_imgs, torch.Tensor):
            orig_imgs = _as_images(orig_imgs)
        features = getattr(self, "_feats", None) if self.args.mode == "track" else None
        names = self.model.names
        results = []
        for number, (image, path, count) in enumerate(zip(orig_imgs, self.batch[0], preds.counts, strict=True)):
            rows = preds.image_rows[number][:count]
            if self._task == "segment" and count:
                masks = self._masks(preds, number, _input_size(img), _size(image))
                parts = _segments(rows, masks, keeps_empty=features is not None)
            else:
                parts = _parts(rows, self._layout)
            results.append((Results if isinstance(image, np.ndarray) else FrameResults)(image, path, names, **parts))
        if features is not None:
            indices = [row[:count].long() for row, count in zip(preds.rows.indices, preds.counts, strict=True)]
            for result, vectors in zip(results, self.get_obj_feats(features, indices), strict=True):
                result.feats = vectors
        if self._task != "detect" and self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()  # Results may be read on any stream.
        return results

    def _tracks_by_features(self) -> bool:
        """A tracker's re-identification reads the head's inputs through a hook, which a graph would not run."""
        return self.args.mode == "track" and bool(self._layers[0].model[-1]._forward_pre_hooks)

    def _select(
        self, pixels: torch.Tensor, iou: float, output: torch.Tensor, prototypes: torch.Tensor | None = None
    ) -> _Selected:
        args = self.args
        selection = Selection(args.conf, args.max_det, class_numbers(args.classes), iou, False, args.agnostic_nms)
        rows = select_rows(output, self._layout, selection)
        input_wh = _input_size(pixels)
        images = self.batch[1]
        sizes = [input_wh] * len(images) if isinstance(images, torch.Tensor) else list(map(_size, images))
        pad, gain, low, high = self._place.send(way_back(self._layout, rows.table.shape[2], input_wh, sizes))
        image_rows = (rows.table - pad).div_(gain).clamp_(low, high).unbind()
        return _Selected(output, prototypes, rows, image_rows, rows.count.tolist())

    def _masks(self, selected: Any, number: int, input_wh: Size, image_wh: Size) -> torch.Tensor:
        count = selected.counts[number]
        prototypes = selected.prototypes[number]
        if not self.args.retina_masks:
            return masks_of(selected.rows.table[number, :count], prototypes, input_wh)
        return masks_of(selected.image_rows[number][:count], without_padding(prototypes, input_wh, image_wh), image_wh)


@functools.cache
def _preprocessing(channels: int, is_filled: bool) -> Preprocessing:
    """An image that fills its input is stretched. Letterboxed, it might shrink by a pixel to fit a rounded side."""
    return Preprocessing("stretch" if is_filled else "ultralytics", channel_order="gray" if channels == 1 else "rgb")


def _outputs(backend: Any, task: str, pixels: torch.Tensor) -> Tensors:
    return named_outputs(backend(pixels), task)


def _parts(rows: torch.Tensor, layout: Layout) -> Tensors:
    """The arguments of `Results`."""
    if layout.task == "detect":
        return {"boxes": rows}
    if layout.task == "obb":
        return {"obb": torch.cat([rows[:, :4], rows[:, ROW_COLUMNS:], rows[:, 4:ROW_COLUMNS]], 1)}
    parts = {"boxes": rows[:, :ROW_COLUMNS]}
    if layout.task == "pose":
        parts["keypoints"] = rows[:, ROW_COLUMNS:].unflatten(1, layout.keypoint_shape)
    return parts


def _segments(rows: torch.Tensor, masks: torch.Tensor, keeps_empty: bool) -> Tensors:
    if not keeps_empty and not all((is_seen := masks.view(torch.bool).flatten(1).any(1)).tolist()):
        rows, masks = rows[is_seen], masks[is_seen]
    return {"boxes": rows[:, :ROW_COLUMNS], "masks": masks}


def _size(image: Any) -> Size:
    shape = image.shape
    return shape[1], shape[0]


def _input_size(pixels: torch.Tensor) -> Size:
    shape = pixels.shape
    return shape[3], shape[2]


def _is_float(image: Any) -> bool:
    return isinstance(image, np.ndarray) and image.dtype != np.uint8


def _as_images(pixels: torch.Tensor) -> np.ndarray:
    """The BGR images that a network's input shows."""
    return convert_torch2numpy_batch(pixels)[..., ::-1]
