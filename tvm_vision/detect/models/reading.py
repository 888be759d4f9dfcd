"""From a batch's outputs to a `Found` for each image, with no cap on the number of detections."""

from collections.abc import Sequence

import numpy as np

from tvm_vision.api import checks
from tvm_vision.families import Decoder, Selection, item, to_host
from tvm_vision.runtime.place import Array

from .found import Found, axis_aligned_bounds
from .names import ClassNames

Size = tuple[int, int]

_USUAL_CAPACITY = 300
_GROWTH = 8
_FIELDS = "count", "boxes", "scores", "classes", "keypoints"


class Reader:
    """The operators return a fixed number of rows. If an image fills them all, the batch is decoded again with more."""

    def __init__(self, decoder: Decoder, names: ClassNames) -> None:
        self._decoder = decoder
        self._task = decoder.layout.task
        self._names = names
        self._capacity = _USUAL_CAPACITY
        """Enough for the last batch, so that a crowded video is decoded once a frame."""

    def __call__(self, outputs: list[Array], sizes: Sequence[Size], selection: Selection) -> list[Found]:
        """`sizes` are those of the images, which may be fewer than the batch was filled up to."""
        fields = self._decoded(outputs, _image_wh(sizes, outputs[0].shape[0]), selection)
        results = []
        for b, size in enumerate(sizes):
            count = int(fields["count"][b]) if min(size) else 0
            found = self._found({name: fields[name][b, :count] for name in _FIELDS[1:] if name in fields}, size)
            if self._task == "segment":
                own = [item(output, b, keep_axis=True) for output in outputs]
                found.masks = self._masks(own, size, selection._replace(max_output=count))
            results.append(found)
        return results

    def _decoded(self, outputs: list[Array], image_wh: object, selection: Selection) -> dict[str, np.ndarray]:
        """All but masks, which are large and so are made once the boxes have been counted."""
        decode = self._decoder.boxes if self._task == "segment" else self._decoder
        limit = selection.max_output
        if limit == checks.MAX_ELEMENTS and self._decoder.layout.family == "rt-detr":
            limit = int(outputs[0].shape[1])
        capacity = min(self._capacity, limit)
        while True:
            result = decode(outputs, image_wh, selection._replace(max_output=capacity))
            names = [name for name in _FIELDS if name in result._fields]
            fields = dict(zip(names, to_host([getattr(result, name) for name in names]), strict=True))
            most = max(fields["count"].tolist())
            if most < capacity or capacity == limit:
                self._capacity = max(_USUAL_CAPACITY, 2 * most)
                return fields
            capacity = min(capacity * _GROWTH, limit)

    def _found(self, rows: dict[str, np.ndarray], size: Size) -> Found:
        boxes, classes = rows["boxes"].astype("float32"), rows["classes"].copy()
        found = Found(boxes, rows["scores"].astype("float32"), classes, self._names.labels(classes.tolist()))
        if self._task == "pose":
            found.keypoints = rows["keypoints"].astype("float32")
        elif self._task == "obb":
            found.rotated_boxes = boxes
            found.boxes = axis_aligned_bounds(boxes).clip(0, np.array(size * 2, "float32"))
        return found

    def _masks(self, outputs: list[Array], size: Size, selection: Selection) -> np.ndarray:
        if not selection.max_output:
            return np.zeros((0, *size[::-1]), bool)
        return to_host([self._decoder(outputs, size, selection).masks])[0][0]


def _image_wh(sizes: Sequence[Size], batch: int) -> object:
    """One size if all are equal, which saves a copy to the GPU. An empty image has been replaced by one pixel."""
    sizes = [size if min(size) else (1, 1) for size in sizes]
    return sizes[0] if len(set(sizes)) == 1 else sizes + sizes[-1:] * (batch - len(sizes))
