"""From images to detections, around any network."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tvm_vision import families
from tvm_vision.api import checks
from tvm_vision.api.images.letterbox import MAX_LISTED_IMAGES
from tvm_vision.api.untraced import untraced
from tvm_vision.families import FAMILIES, TASKS, Claims, Decoder, Layout, Preprocessing, Selection
from tvm_vision.families.layout import FAMILIES_WITH_TASKS
from tvm_vision.runtime.place import Array
from tvm_vision.runtime.places import place_of

from .found import Found
from .names import ClassNames
from .networks import as_network
from .reading import Reader

Names = Sequence[str] | Mapping[int, str] | str | os.PathLike[str]

_BLANK_PIXEL = np.zeros((1, 1, 3), "uint8")


class Detector:
    """Goes from images to detections: our preprocessing, your network, and our post-processing, all on its device.

    Args:
        network: Any callable that takes a batch [B, C, height, width]. A `torch.nn.Module` gets tensors of its own
            device and type. Any other callable gets the kind of array that the images are.
        family: Fixes the preprocessing and the decoding together: "yolov8", "nms-free", "yolov5", "yolov6", "yolox",
            "yolox-decoded", "detr", "rt-detr" or "boxes-scores". See [Families](models.md#families).
        input_wh: The (width, height) of the network's input.
        channel_order: That of your images: "bgr" as from OpenCV, or "rgb" as from Pillow and torchvision.
        task: "detect", or for "yolov8" and "nms-free" also "segment", "pose" or "obb".
        names: Those of the classes: a list, a mapping from their numbers, or a file.
        preprocessing: Replaces the family's.
        keypoint_shape: A pose's number of points, and of values in each. The default is (17, 3).
        has_background: Whether class 0 of "boxes-scores" is the background. With None it is, if the scores are a
            softmax that gives it nearly every box.
        batch_size: For a network that takes exactly so many images. With None it gets those of a call, 64 at a time.
        dtype: The type of the network's input. The default is a module's own, or float32.
    """

    def __init__(
        self,
        network: Callable[[Array], Any],
        family: str,
        input_wh: Sequence[int],
        *,
        channel_order: str,
        task: str = "detect",
        names: Names | None = None,
        preprocessing: Preprocessing | None = None,
        keypoint_shape: tuple[int, int] | None = None,
        has_background: bool | None = None,
        batch_size: int | None = None,
        dtype: Any = None,
    ) -> None:
        self.family = checks.choice("family", family, FAMILIES)
        self.task = checks.choice("task", task, TASKS if family in FAMILIES_WITH_TASKS else TASKS[:1])
        self.input_wh = checks.size_pair("input_wh", input_wh)
        self.channel_order = checked_channel_order(channel_order)
        self.batch_size = None if batch_size is None else checked_batch_size(batch_size)
        self._own_preprocessing = checked_preprocessing(preprocessing)
        dtype = None if dtype is None else checks.choice("dtype", checks.dtype_name(dtype), checks.FLOATS)
        self._network = as_network(network, dtype)
        self._names = ClassNames.of(names)
        self._claims = checked_claims(family, task, keypoint_shape, has_background)
        self.layout = Layout(family, task)
        self._reader: Reader | None = None
        """None until the network's first outputs have shown the rest of their layout."""

    @property
    def preprocessing(self) -> Preprocessing:
        """It can be replaced between calls."""
        return self._own_preprocessing or self.layout.preprocessing

    @preprocessing.setter
    def preprocessing(self, preprocessing: Preprocessing) -> None:
        self._own_preprocessing = self._network.fitted(
            checked_preprocessing(preprocessing) or self.layout.preprocessing
        )
        if self._reader:
            self._settle(self.layout)

    @property
    def names(self) -> np.ndarray:
        """Those of the classes, or their numbers as strings."""
        return self._names.labels(range(self.layout.classes or self._names.count))

    @untraced
    def __call__(
        self,
        image: Array,
        score_threshold: float = 0.25,
        iou_threshold: float | None = None,
        max_output: int | None = None,
        *,
        classes: Sequence[int | str] | None = None,
        multi_label: bool = False,
        class_agnostic: bool = False,
    ) -> Any:
        """The objects in an image. Boxes are clipped to it, but for those of the DETR families. It synchronizes.

        Args:
            image: uint8 [H, W, 3], or with an alpha channel, or gray, on the host or a GPU. Or a batch: [B, H, W, C],
                or a list of images of any sizes.
            score_threshold: Only scores `>` this take part.
            iou_threshold: A box suppresses those that it overlaps by more. None is 0.45. This and the last two
                arguments are errors for a model that needs no NMS, or has it inside.
            max_output: The most detections to return for each image. With None there is no cap, but a DETR gives no
                more detections than it has queries.
            classes: The numbers or names of the classes to keep.
            multi_label: Whether a box may have other classes than its best.
            class_agnostic: Whether a box suppresses those of other classes too.

        Returns:
            A [`Found`](#found), or for a batch a list with one for each image.
        """
        selection = Selection(
            score_threshold=checks.real("score_threshold", score_threshold),
            max_output=checks.limit("max_output", max_output),
            classes=None if classes is None else self.class_numbers(classes),
            **self._nms_options(iou_threshold, multi_label, class_agnostic),
        )
        if len(getattr(image, "shape", ())) == 4:
            image = [families.item(image, i) for i in range(image.shape[0])]
        if not isinstance(image, list | tuple):
            _channel_count(image)
            return self._detect([image], selection)[0]
        found: dict[int, Found] = {}
        for numbers in _batches(image, self.batch_size or MAX_LISTED_IMAGES):
            found.update(zip(numbers, self._detect([image[i] for i in numbers], selection), strict=True))
        return [found[i] for i in range(len(image))]

    def class_numbers(self, classes: Sequence[int | str]) -> list[int]:
        """The numbers of some classes. A `ValueError` names one that the model lacks.

        Args:
            classes: As in `Detector.__call__`.
        """
        return self._names.numbers(classes, self.layout.classes)

    def _nms_options(self, iou_threshold: Any, multi_label: Any, class_agnostic: Any) -> dict[str, Any]:
        """Those that were given."""
        flags = {"multi_label": multi_label, "class_agnostic": class_agnostic}
        options: dict[str, Any] = {name: True for name, value in flags.items() if checks.flag(name, value)}
        if iou_threshold is not None:
            options["iou_threshold"] = checks.real("iou_threshold", iou_threshold, 0)
        if ignored := self.layout.ignored(options):
            reason = f"a model of the family {self.family!r} chooses its boxes itself, or has its NMS inside"
            raise ValueError(f"{ignored[0]}: it would have no effect, because {reason}")
        return options

    def _detect(self, images: list[Array], selection: Selection) -> list[Found]:
        """For one batch."""
        sizes = [(int(image.shape[1]), int(image.shape[0])) for image in images]
        with self._network.batch():
            preprocessing = self.preprocessing
            outputs = self._outputs(images, preprocessing)
            reader = self._reader or self._identify(outputs)
            if preprocessing != self.preprocessing:  # The first outputs have shown a form that is trained otherwise.
                outputs = self._outputs(images, self.preprocessing)
            if selection.classes:
                self.class_numbers(selection.classes)
            return reader(outputs, sizes, selection)

    def _outputs(self, images: list[Array], preprocessing: Preprocessing) -> list[Array]:
        place, dtype = self._network.input_kind(images[0])
        images = [_BLANK_PIXEL if 0 in image.shape else self._network.borrowed(image) for image in images]
        images = families.to_place(images, place, functools.partial(families.rows_read, self.input_wh, preprocessing))
        images += images[-1:] * ((self.batch_size or 0) - len(images))
        pixels = families.preprocess(images, self.input_wh, preprocessing, self.channel_order, dtype)
        outputs = self._network.outputs(pixels, self.family, self.task)
        if any(tuple(output.shape[:1]) != (len(images),) for output in outputs):
            shapes = ", ".join(str(list(output.shape)) for output in outputs)
            raise ValueError(f"network: expected outputs for a batch of {len(images)}, got shapes {shapes}")
        return outputs

    def _identify(self, outputs: list[Array]) -> Reader:
        first = [_as_numpy(families.item(output, 0, keep_axis=True)) for output in outputs]
        layout = families.identify(first, self.input_wh, self._claims)
        self._names.check_count(layout.classes)
        return self._settle(layout)

    def _settle(self, layout: Layout) -> Reader:
        self.layout = layout
        self._reader = Reader(Decoder(layout, self.input_wh, self.preprocessing.letterbox), self._names)
        return self._reader


def checked_channel_order(channel_order: Any) -> str:
    return checks.choice("channel_order", channel_order, ("bgr", "rgb"))


def checked_batch_size(batch_size: Any) -> int:
    return checks.integer("batch_size", batch_size, 1, MAX_LISTED_IMAGES)


def checked_preprocessing(preprocessing: Any) -> Preprocessing | None:
    if not isinstance(preprocessing, Preprocessing | None):
        raise TypeError(f"preprocessing: expected a Preprocessing, got {type(preprocessing).__name__}")
    return preprocessing


def checked_claims(family: Any, task: Any, keypoint_shape: Any, has_background: Any) -> Claims:
    if keypoint_shape is not None:
        keypoint_shape = checks.size_pair("keypoint_shape", keypoint_shape)
        checks.choice("the values of a keypoint", keypoint_shape[1], (2, 3))
    return Claims(
        checks.choice("family", family, (*FAMILIES, None)),
        checks.choice("task", task, (*TASKS, None)),
        keypoint_shape=keypoint_shape,
        has_background=None if has_background is None else checks.flag("has_background", has_background),
    )


def _batches(images: Sequence[Array], size: int) -> list[list[int]]:
    """The images' numbers, in batches whose images have equally many channels."""
    channels = list(map(_channel_count, images))
    order = sorted(range(len(images)), key=channels.__getitem__)
    groups = [list(group) for _, group in itertools.groupby(order, channels.__getitem__)]
    return [group[start : start + size] for group in groups for start in range(0, len(group), size)]


def _channel_count(image: Array) -> int:
    """Checks an image. An empty one is later replaced by a blank color pixel."""
    library = place_of(image, "image").library
    if (dtype := checks.dtype_of(getattr(image, "dtype", "a list"))) != "uint8":
        raise TypeError(f"image: expected a {library} array of uint8, got {dtype}")
    shape = tuple(image.shape)
    if len(shape) not in (2, 3) or shape[2:] not in ((), (1,), (3,), (4,)):
        raise ValueError(f"image: expected shape [H, W], or [H, W, C] with 1, 3 or 4 channels, got {list(shape)}")
    return _BLANK_PIXEL.shape[2] if 0 in shape else (*shape, 1)[2]


def _as_numpy(output: Array) -> np.ndarray:
    is_unknown_to_numpy = checks.dtype_of(output.dtype) == "bfloat16" and hasattr(output, "float")
    return place_of(output, "output").to_numpy(output.float() if is_unknown_to_numpy else output)
