"""The rows of benchmark_relay.py. Sizes and inputs follow scripts/benchmarks, which needs PyTorch and TVM 0.27."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from tvm import relay

from tvm_vision.selfcheck.samples import batch_of_boxes, clustered_boxes, rpn_outputs, scores
from tvm_vision.selfcheck.samples.rois import indexed_proposals

Arrays = Sequence[np.ndarray]
Generator = np.random.Generator


class Workload(NamedTuple):
    name: str
    call: Callable[..., relay.Expr]
    """Relay's operator, given the graph's inputs."""
    types: Sequence[tuple[tuple[int, ...], str]]
    """The shape and element type of each input."""
    inputs: Mapping[str, Callable[[Generator], Arrays]]
    """Each set of inputs that the graph is timed on, by a suffix for the row's name."""
    defined: Callable[..., Arrays] = lambda *outputs: outputs
    """The outputs without the padding that Relay leaves unwritten."""


def _floats(*shapes: tuple[int, ...]) -> list[tuple[tuple[int, ...], str]]:
    return [(shape, "float32") for shape in shapes]


def _proposal(batch: int) -> Workload:
    def call(*inputs: relay.Expr) -> relay.Expr:
        return relay.vision.proposal(*inputs, (8.0, 16.0, 32.0), (0.5, 1.0, 2.0), 16, 0.7, 6000, 300, 16, False)

    types = _floats((batch, 18, 38, 63), (batch, 36, 38, 63), (batch, 3))
    return Workload(
        f"proposal 38x63x9, batch {batch}", call, types, {"": lambda rng: rpn_outputs(rng, batch, 9, 63, 38)}
    )


def _sorting(name: str, call: Callable[..., relay.Expr], rows: int, length: int) -> Workload:
    def make(rng: Generator) -> Arrays:
        normal = rng.standard_normal((rows, length), "float32")
        return [1 / (1 + np.exp(2 - normal))]

    inputs = {"": make, ", all equal": lambda rng: [np.ones((rows, length), "float32")]}
    return Workload(f"{name} {rows}x{length}", call, _floats((rows, length)), inputs)


def _integer_argsort(rows: int, length: int) -> Workload:
    def make(rng: Generator) -> Arrays:
        return [(1000 * rng.standard_normal((rows, length), "float32")).astype("int32")]

    return Workload(f"argsort i32 {rows}x{length}", relay.argsort, [((rows, length), "int32")], {"": make})


def _topk(k: int, rows: int, length: int) -> Workload:
    return _sorting(f"topk {k} of", lambda x: relay.topk(x, k).astuple(), rows, length)


def _nms(n: int, classes: int = 1, *, worst_cases: bool = False) -> Workload:
    """At an IoU of 0.5, with the options that the PyTorch front end uses."""

    def call(table: relay.Expr) -> relay.Expr:
        count = relay.const([n])
        indices = relay.const(np.arange(n, dtype="int32")[None])
        columns = {"id_index": 0} if classes > 1 else {"id_index": -1, "force_suppress": True}
        return relay.vision.non_max_suppression(table, count, indices, -1, 0.5, **columns).astuple()

    def table(rng: Generator, boxes: np.ndarray, values: np.ndarray) -> Arrays:
        return [np.column_stack([rng.integers(classes, size=n), values, boxes])[None].astype("float32")]

    def in_a_row(step: int, rng: Generator) -> Arrays:
        boxes = np.array([0, 0, 10, 10]) + np.arange(n)[:, None] * np.array([step, 0, step, 0])
        return table(rng, boxes, np.arange(n, 0, -1))

    inputs: dict[str, Any] = {"": lambda rng: table(rng, clustered_boxes(rng, n), 1 - scores(rng, n))}
    if worst_cases:
        steps = {", no overlaps": 20, ", all identical": 0, ", one chain": 3}
        inputs |= {note: partial(in_a_row, step) for note, step in steps.items()}
    name = f"non_max_suppression {n}" + (f", {classes} classes" if classes > 1 else "")
    return Workload(name, call, _floats((1, n, 6)), inputs, lambda kept, count: (kept[0, : count.item()],))


def _valid_counts(n: int) -> Workload:
    def call(table: relay.Expr) -> relay.Expr:
        return relay.vision.get_valid_counts(table, 0.5).astuple()

    return Workload(f"get_valid_counts {n}", call, _floats((1, n, 6)), {"": lambda rng: [scores(rng, 1, n, 6)]})


def _all_class_nms(batch: int, n: int, classes: int) -> Workload:
    def call(boxes: relay.Expr, table: relay.Expr) -> relay.Expr:
        return relay.vision.all_class_non_max_suppression(boxes, table, 300, 0.7, 0.5).astuple()

    def make(candidates: int, rng: Generator) -> Arrays:
        """About so many of an image's scores are over the threshold."""
        return batch_of_boxes(rng, batch, n), 1 / (1 + scores(rng, batch, classes, n) * (n * classes / candidates))

    inputs = {f", {candidates} candidates": partial(make, candidates) for candidates in (400, 8000)}
    name = f"all_class_non_max_suppression {batch}x{n}x{classes}"
    types = _floats((batch, n, 4), (batch, classes, n))
    return Workload(name, call, types, inputs, lambda rows, count: (rows[: count.item()],))


def _roi_align(boxes: int, channels: int, height: int, width: int, stride: int, layout: str = "NCHW") -> Workload:
    sizes = {"N": 1, "C": channels, "H": height, "W": width}
    shape = tuple(sizes[axis] for axis in layout)

    def make(rng: Generator) -> Arrays:
        return rng.standard_normal(shape, "float32"), indexed_proposals(rng, 1, boxes, width * stride, height * stride)

    call = partial(relay.vision.roi_align, pooled_size=(7, 7), spatial_scale=1 / stride, sample_ratio=2, layout=layout)
    name = f"roi_align {boxes} at 7x7 of {'x'.join(map(str, shape))}, {layout}"
    return Workload(name, call, _floats(shape, (boxes, 5)), {"": make})


def _multibox(batch: int, n: int, classes: int) -> Workload:
    def call(*inputs: relay.Expr) -> relay.Expr:
        return relay.vision.multibox_transform_loc(*inputs).astuple()

    def make(rng: Generator) -> Arrays:
        """The background wins nearly everywhere, as in a trained SSD."""
        probabilities = rng.dirichlet([2] + [0.01] * (classes - 1), (batch, n)).transpose(0, 2, 1).astype("float32")
        anchors = clustered_boxes(rng, n)[None]
        return probabilities, rng.standard_normal((batch, 4 * n), "float32"), anchors / anchors.max()

    def defined(rows: np.ndarray, counts: np.ndarray) -> Arrays:
        return [own[:count] for own, count in zip(rows, counts, strict=True)]

    types = _floats((batch, classes, n), (batch, 4 * n), (1, n, 4))
    return Workload(f"multibox_transform_loc {batch}x{n}x{classes}", call, types, {"": make}, defined)


_SORTED_SHAPES = (1, 21546), (80, 10647), (1, 1048576)

WORKLOADS = [
    _proposal(1),
    _proposal(8),
    *(_sorting("argsort f32", partial(relay.argsort, is_ascend=False), *shape) for shape in _SORTED_SHAPES),
    *(_sorting("sort f32", partial(relay.sort, is_ascend=False), *shape) for shape in _SORTED_SHAPES),
    _sorting("sort f32", partial(relay.sort, is_ascend=False), 1, 300),
    _sorting("argsort f32", partial(relay.argsort, is_ascend=False), 1, 10485760),
    _integer_argsort(162336, 1024),
    _integer_argsort(16384, 6977),
    _topk(1000, 8, 200000),
    _topk(300, 8, 672000),
    _topk(100, 32, 24000),
    _topk(1000, 1, 2000000),
    _topk(1000, 8, 2000000),
    _nms(1000, worst_cases=True),
    _nms(6000),
    _nms(20000, worst_cases=True),
    _nms(100000),
    _nms(10000, 80),
    _valid_counts(8732),
    *(_all_class_nms(batch, 8400, 80) for batch in (1, 8, 32)),
    _all_class_nms(8, 8400, 1203),
    _all_class_nms(1, 200, 20000),
    _all_class_nms(8, 200700, 80),
    _all_class_nms(1, 30000, 1),
    _roi_align(300, 1024, 38, 63, 16),
    _roi_align(1000, 256, 200, 304, 4),
    *(_roi_align(300, channels, 38, 63, 16) for channels in (32, 128)),
    _roi_align(300, 1024, 38, 63, 16, "NHWC"),
    _roi_align(1000, 256, 200, 304, 4, "NHWC"),
    _multibox(1, 8732, 21),
    _multibox(1, 1917, 91),
]
"""Relay's `multibox_transform_loc` accesses illegal memory at batch 8, which would end the run."""
