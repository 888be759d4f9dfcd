"""A model in an ONNX file, as a `Detector`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from tvm_vision.api import checks
from tvm_vision.compiler.targets import Cuda, parse_target
from tvm_vision.compiler.tools import BuildError
from tvm_vision.families import Claims, Layout, Preprocessing, identify
from tvm_vision.families.identify import by_shape
from tvm_vision.families.preprocessing import IMAGENET_MEAN, IMAGENET_STD

from ..models.detector import (
    Detector,
    Names,
    checked_batch_size,
    checked_channel_order,
    checked_claims,
    checked_preprocessing,
)
from ..models.names import ClassNames

if TYPE_CHECKING:
    from .file import OnnxFile


class OnnxDetector(Detector):
    """A `Detector` whose network runs in onnxruntime, and whose arguments come from the file. It is called likewise.

    Args:
        path: An ONNX file. A `ValueError` names one that cannot be used, or the argument that it needs.
        target: "cpu", "cuda", or "cuda:1" for another GPU than the first. If onnxruntime cannot use the GPU, a
            `BuildError` says what to install.
        input_wh: The (width, height) of the network's input, if the model leaves that open. The default is the
            metadata's, or 640 x 640.
        providers: onnxruntime's execution providers, as names or (name, options). The default is the target's.
        names: Those of the classes: a list, a mapping from their numbers, or a file. The default is the metadata's.
        family: One of [the families](models.md#families), where the outputs do not tell.
        task: "detect", "segment", "pose" or "obb", where the metadata does not tell.
        keypoint_shape: A pose's number of points, and of values in each. The default is the metadata's, or (17, 3).
        batch_size: How many images the network takes at once, if the model leaves that open.
        channel_order, preprocessing, has_background: As in `Detector`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        target: str = "cpu",
        *,
        channel_order: str,
        input_wh: Sequence[int] | None = None,
        preprocessing: Preprocessing | None = None,
        providers: Sequence[Any] | None = None,
        names: Names | None = None,
        family: str | None = None,
        task: str | None = None,
        keypoint_shape: tuple[int, int] | None = None,
        has_background: bool | None = None,
        batch_size: int = 1,
    ) -> None:
        gpu = _gpu_of(target)
        checked_channel_order(channel_order)
        checked_preprocessing(preprocessing)
        checked_batch_size(batch_size)
        size = None if input_wh is None else checks.size_pair("input_wh", input_wh)
        claims = checked_claims(family, task, keypoint_shape, has_background)
        given_names = ClassNames.of(names)
        try:
            from .file import OnnxFile
            from .network import open_network
        except ModuleNotFoundError as error:
            raise BuildError(f"{error}: install tvm-vision[onnx], or tvm-vision[onnx-gpu] for CUDA") from error
        try:
            file = OnnxFile.read(Path(path), batch_size, size)
            class_names = ClassNames(file.names) if names is None else given_names
            claims = _completed(claims, file, class_names)
            if file.output_shapes:  # Starting onnxruntime on a GPU takes seconds, so what can be refused now is.
                by_shape(file.output_shapes, file.input_wh, claims)
            network = open_network(file, gpu, providers)
            layout = identify(network.blank_outputs, file.input_wh, claims)
            given_names.check_count(layout.classes)
            preprocessing = network.fitted(preprocessing or _trained_preprocessing(layout, file))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from error
        super().__init__(
            network,
            layout.family,
            file.input_wh,
            channel_order=channel_order,
            task=layout.task,
            names=class_names.by_number,
            preprocessing=preprocessing,
            batch_size=file.input_shape[0],
        )
        self._settle(layout)
        self.session = network.session
        self.has_cuda_graph = network.has_cuda_graph


def _gpu_of(target: Any) -> int | None:
    """A target may also name an architecture. The operators are built for the device that they run on in any case."""
    kind, _, detail = str(target).partition(":")
    if kind == "cuda" and (detail.isdecimal() or not detail):
        return int(detail or 0)
    return 0 if target != "cpu" and isinstance(parse_target(target), Cuda) else None


def _completed(claims: Claims, file: "OnnxFile", names: ClassNames) -> Claims:
    """What the user has not said, the file may."""
    return claims._replace(
        family=claims.family or file.family,
        task=claims.task or file.task,
        classes=names.count or None,
        keypoint_shape=claims.keypoint_shape or file.keypoint_shape,
        is_final=file.is_final,
    )


def _trained_preprocessing(layout: Layout, file: "OnnxFile") -> Preprocessing:
    """RF-DETR, which is known by the names of its outputs, is normalized where the other RT-DETRs are not."""
    if layout.family == "rt-detr" and "dets" in file.output_names:
        return attrs.evolve(layout.preprocessing, mean=IMAGENET_MEAN, std=IMAGENET_STD)
    return layout.preprocessing
