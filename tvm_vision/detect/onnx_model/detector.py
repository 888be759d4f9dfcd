"""A YOLO model in an ONNX file, as a detector of objects in images."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tvm_vision import api
from tvm_vision.api import checks
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.tools import BuildError
from tvm_vision.runtime import driver
from tvm_vision.runtime.place import Array
from tvm_vision.runtime.places import place_of

from .family import FAMILIES, TASKS, Claims, identify
from .found import Found, corners
from .names import numbered, read_names
from .network import Network, item

_BLANK = 114 / 255
_NOTHING = np.zeros((1, 1, 3), "uint8")


class OnnxDetector:
    """A YOLO model for boxes, masks, poses or rotated boxes, compiled on first use, with our steps before and after it.

    Args:
        path: An ONNX file. A `ValueError` names one that cannot be used, or the argument that it needs.
        target: "cpu", "cuda", or a full name such as "cuda:sm_90".
        names: Those of the classes: a list, a mapping from their numbers, or a file. The default is the metadata's.
        family: "yolox", "yolox-decoded", "yolov5", "yolov6", "yolov8" or "nms-free", where the output does not tell.
        task: "detect", "segment", "pose" or "obb", where the metadata does not tell.
        keypoint_shape: A pose's number of points, and of values in each. The default is the metadata's, or (17, 3).
        batch_size: How many images the network takes at once, if the model leaves that open.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: str = "cpu",
        *,
        names: Sequence[str] | Mapping[int, str] | os.PathLike[str] | None = None,
        family: str | None = None,
        task: str | None = None,
        keypoint_shape: tuple[int, int] | None = None,
        batch_size: int = 1,
    ) -> None:
        given = (
            None if names is None else read_names(names) if isinstance(names, str | os.PathLike) else numbered(names)
        )
        family, task = checks.choice("family", family, (*FAMILIES, None)), checks.choice("task", task, (*TASKS, None))
        if keypoint_shape is not None:
            keypoint_shape = checks.size_pair("keypoint_shape", keypoint_shape)
            checks.choice("the values of a keypoint", keypoint_shape[1], (2, 3))
        target = {"cpu": "cpu:native"}.get(target, f"cuda:{driver.architecture(0)}" if target == "cuda" else target)
        chosen, batch_size = parse_target(target), checks.integer("batch_size", batch_size, 1)
        try:
            from .file import OnnxFile
        except ImportError as error:
            raise BuildError("reading an ONNX model needs the onnx extra: pip install onnx onnx-ir") from error
        try:
            file = OnnxFile.read(Path(path), batch_size)
            self._network, self._names = Network(file, chosen), file.names if given is None else given
            self.batch_size, _, height, width = file.input_shape
            self.input_wh, self._dtype, named = (width, height), file.dtype, max(self._names, default=-1) + 1
            blank = map(self._network.place.to_numpy, self._network(np.full(file.input_shape, _BLANK, file.dtype)))
            claims = Claims(
                family, task or file.task, named or None, keypoint_shape or file.keypoint_shape, file.is_final
            )
            self.family = identify(list(blank), self.input_wh, claims)
            if given is not None and self.family.classes not in (None, named):
                raise ValueError(f"the model has {self.family.classes} classes, but {named} names were given")
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        self.machine, self.device = self._network.machine, self._network.device
        self.names = self._labels(range(self.family.classes or named))

    def __call__(
        self,
        image: Array,
        score_threshold: float = 0.25,
        iou_threshold: float = 0.45,
        max_output: int = 300,
        *,
        classes: Sequence[int | str] | None = None,
        multi_label: bool = False,
    ) -> Any:
        """The objects in an image, with their boxes clipped to it.

        Args:
            image: An upright image of uint8 RGB [H, W, 3], on the host or on the detector's GPU. Or a batch:
                [B, H, W, 3], or a list of images of any sizes.
            score_threshold: Only scores `>` this take part.
            iou_threshold: As in `nms`.
            max_output: The most detections to return for each image.
            classes: The numbers or names of the classes to keep.
            multi_label: Whether a box may have other classes than its best. An NMS-free model has already chosen.

        Returns:
            A [`Found`](#found) of NumPy arrays, or for a batch a list with one for each image.
        """
        options = {
            "score_threshold": checks.real("score_threshold", score_threshold),
            "iou_threshold": checks.real("iou_threshold", iou_threshold, 0),
            "max_output": checks.integer("max_output", max_output),
            "classes": None if classes is None else self.class_numbers(classes),
            "multi_label": checks.flag("multi_label", multi_label),
        }
        if len(getattr(image, "shape", ())) == 4:
            image = [item(image, i) for i in range(image.shape[0])]
        is_batch = isinstance(image, list | tuple)
        images, step = list(map(self._accepted, image if is_batch else [image])), self.batch_size
        found = [f for i in range(0, len(images), step) for f in self._detect(images[i : i + step], options)]
        return found if is_batch else found[0]

    def class_numbers(self, classes: Sequence[int | str]) -> list[int]:
        """The numbers of some classes. A `ValueError` names one that the model lacks.

        Args:
            classes: As in `OnnxDetector.__call__`.
        """
        numbers = []
        for wanted in [classes] if isinstance(classes, str) else classes:
            if named := [number for number, name in self._names.items() if name == wanted]:
                numbers += named
            elif isinstance(wanted, str) and not wanted.isdecimal():
                raise ValueError(f"classes: the model has no class called {wanted!r}")
            else:
                most = (self.family.classes or checks.MAX_ELEMENTS) - 1
                numbers.append(checks.integer("classes", int(wanted) if isinstance(wanted, str) else wanted, 0, most))
        return numbers

    def inputs(self, image: Array) -> list[Any]:
        """An image's letterboxed pixels, which `machine["main"]` takes, and its size, as TVM tensors.

        Args:
            image: One image, as in `OnnxDetector.__call__`.
        """
        image = self._accepted(image)
        arrays = self._letterboxed([image]), np.array([_size(image)], "int32")
        return list(map(self._network.tensor, arrays))

    def _accepted(self, image: Array) -> Array:
        """The image, on the network's device."""
        source, own = place_of(image, "image"), self._network.place
        if (dtype := checks.dtype_of(getattr(image, "dtype", "a list"))) != "uint8":
            raise TypeError(f"image: expected a {source.library} array of uint8, got {dtype}")
        checks.check_shape("image", image.shape, ("H", "W", 3))
        if source.is_host:
            return own.from_numpy(source.to_numpy(image))
        if source.gpu != own.gpu:
            raise ValueError(f"image: expected one on the host{' or on cuda:0' * (not own.is_host)}, got {source}")
        return image

    def _letterboxed(self, images: list[Array]) -> Array:
        """A whole batch for the network. A blank pixel stands for an image that is missing or empty."""
        images = [p if 0 not in p.shape else place_of(p, "image").from_numpy(_NOTHING) for p in images]
        images += images[-1:] * (self.batch_size - len(images))
        batch = images if self.batch_size > 1 else images[0]
        return api.OPERATORS["letterbox"](batch, self.input_wh, dtype=self._dtype, **self.family.preparation)

    def _detect(self, images: list[Array], options: dict[str, Any]) -> list[Found]:
        pixels = self._letterboxed(images)  # Its memory is needed until the results have been read.
        outputs = self._network(pixels)[: 1 + (self.family.task == "segment")]
        if self.family.is_transposed:
            outputs[0] = self._network.transposed(outputs[0])
        return [
            self._read([item(output, i, keep_axis=True) for output in outputs], _size(image), options)
            for i, image in enumerate(images)
        ]

    def _read(self, outputs: list[Array], size: tuple[int, int], options: dict[str, Any]) -> Found:
        """One image's outputs, as its detections."""
        task, place, (width, height) = self.family.task, self._network.place, size
        options = options | {"image_wh": (max(width, 1), max(height, 1))}
        # Masks are large, so the boxes are counted first.
        results = self._decoded("detect" if task == "segment" else task, outputs[:1], options)
        count = int(place.to_numpy(results.count)[0]) if width and height else 0
        boxes, scores, classes = (place.to_numpy(result)[0, :count].copy() for result in results[:3])
        boxes, extras = boxes.astype("float32"), {"classes": classes}
        if task == "obb":
            extras["rotated_boxes"], points = boxes, corners(boxes).clip(0, np.array(size, "float32"))
            boxes = np.hstack([points.min(axis=1), points.max(axis=1)])
        elif task == "pose":
            extras["keypoints"] = place.to_numpy(results.keypoints)[0, :count].astype("float32")
        elif task == "segment" and count:
            masks = self._decoded(task, outputs, options | {"max_output": count}).masks
            extras["masks"] = np.require(place.to_numpy(masks)[0], requirements="W")
        elif task == "segment":
            extras["masks"] = np.zeros((0, height, width), bool)
        found = Found(boxes, scores.astype("float32"), self._labels(classes.tolist()))
        vars(found).update(extras)
        return found

    def _decoded(self, task: str, outputs: list[Array], options: dict[str, Any]) -> Any:
        family = self.family
        options = options | {"letterbox": family.preparation["letterbox"]}
        if task != "detect":
            name, options["nms_free"] = f"yolov8_{task}", family.name == "nms-free"
            options |= {"keypoint_shape": family.keypoint_shape} if task == "pose" else {}
        elif family.name == "nms-free":
            name = "yolov10_detect"
            del options["iou_threshold"], options["multi_label"]
        elif family.name == "yolov8":
            name, options["num_classes"] = "yolov8_detect", family.classes
        else:
            name, options["strides"] = "yolox_detect", family.strides
        return api.OPERATORS[name](*outputs, self.input_wh, **options)

    def _labels(self, classes: Sequence[int]) -> np.ndarray:
        return np.array([self._names.get(number, str(number)) for number in classes], str)


def _size(image: Array) -> tuple[int, int]:
    return int(image.shape[1]), int(image.shape[0])
