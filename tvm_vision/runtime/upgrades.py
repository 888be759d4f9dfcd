"""Reading what earlier releases stored: manifests, their libraries, and the records of tuning logs.

Everything is brought to today's form here, so that no other code needs to know the old ones. For pickles, see
`tvm_vision/moved.py`.

    Manifest 1   One target for the whole folder. Libraries have only `main`. Signatures have no requirements.
    Manifest 2   No `host`. Entries have no `defaults`, and PTX does not state its minor version of CUDA.
    Record 1     No `elements` and no `options`.
    Record 2     The names on the left in the tables below.
"""

import importlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from . import elf
from .dltensor import describe
from .place import Array, ArrayPlace, dtype_name
from .runners import compacted, explain
from .signature import Signature

Json = dict[str, Any]

RENAMED_CONFIGS = {
    "ClassesConfig": "PerClassNmsConfig",
    "LevelsConfig": "LevelTopKConfig",
    "SoftConfig": "SoftNmsConfig",
    "SuppressConfig": "NmsConfig",
}
RENAMED_FIELDS = {
    "CascadeTileConfig": {"few": "warp_finish_windows"},
    "ClassesConfig": {"marked_classes": "classes_per_warp"},
    "HogBlocksConfig": {"longest_strip": "max_strip_rows", "strip": "strip_rows"},
    "IntegralConfig": {"jobs": "tasks", "least_pixels": "min_parallel_pixels"},
    "IouConfig": {"streams": "streaming_stores"},
    "LevelsConfig": {"spans": "max_chunks", "thinning": "min_reduction"},
    "MasksConfig": {"band": "rows_per_block", "strip": "rows_per_warp"},
    "PasteConfig": {"band": "rows_per_block"},
    "PyramidConfig": {"spread": "blocks_per_tile"},
    "RoiAlignConfig": {"ordinary": "channels_first"},
    "SoftConfig": {"offers": "nominees"},
    "SortConfig": {
        "count_threads": "rank_sort_threads",
        "counted_run": "rank_sort_run",
        "sorted_run": "radix_sort_run",
        "span_tile": "chunk_tile",
    },
    "SuppressConfig": {"parts": "threads_per_box", "short": "single_block_length"},
}
"""By the old name of their config class."""
RENAMED_OPTIONS = {"letterbox": {"pictures": "list_length"}}
"""By operator."""

_YOLO_OPTIONS = {"multi_label": True, "class_dtype": None, "has_num_classes": False}
ADDED_OPTIONS: dict[str, Json] = {
    "cascade_hits": {"lbp": False},
    "dense_detect": {"has_top_k": True},
    "integral_image": {"channels_last": False},
    "letterbox": {"image_channels": 3, "input_channels": 3, "normalized": False, "antialias": False},
    "multiclass_nms": {"multi_label": True, "box_per_class": False},
    "paste_masks": {"square": True},
    "yolo_detect": _YOLO_OPTIONS,
    "yolov8_detect": _YOLO_OPTIONS,
    "yolox_detect": _YOLO_OPTIONS,
}
"""By operator: the value that describes a library which was compiled before the option existed."""
_OMITTED_OPTIONS = {
    "box_per_class": False,
    "class_dtype": None,
    "has_num_classes": False,
    "idx_dtype": None,
    "letterbox": None,
}
"""What a call means when it leaves these out. They stand in for the `defaults` of an old entry."""


def upgrade_manifest(document: Json, folder: Path) -> Json:
    """From format 1 or 2."""
    operators = document["operators"]
    if document["format"] == 1:
        old = {"target": document["target"], "is_format_1": True}
        operators = {name: [entry | old] for name, entry in operators.items()}
    libraries = (_library(folder, entry) for builds in operators.values() for entry in builds)
    return {
        "host": next(map(elf.host_of, filter(None, libraries)), elf.THIS_HOST),
        "operators": {name: [_upgrade_entry(e, folder) for e in builds] for name, builds in operators.items()},
    }


def upgrade_record(fields: Json) -> Json:
    """From format 1 or 2."""
    config = {
        RENAMED_CONFIGS.get(kind, kind): _renamed(values, RENAMED_FIELDS.get(kind, {}))
        for kind, values in fields["config"].items()
    }
    options = _renamed(fields["options"], RENAMED_OPTIONS.get(fields["operator"], {}))
    return fields | {"config": config, "options": options}


def _upgrade_entry(entry: Json, folder: Path) -> Json:
    operator = entry["operator"]
    options = ADDED_OPTIONS.get(operator, {}) | _renamed(entry["options"], RENAMED_OPTIONS.get(operator, {}))
    defaults = {name: _OMITTED_OPTIONS.get(name, value) for name, value in options.items()}
    upgraded = entry | {"options": options, "defaults": defaults}
    if entry["target"].startswith("cuda:compute") and (version := elf.ptx_cuda_of(_library(folder, entry))):
        upgraded["needs"] = dict(entry["needs"], cuda_minor=version[1])
    return upgraded


def _renamed(values: Json, names: dict[str, str]) -> Json:
    return {names.get(name, name): value for name, value in values.items()}


def _library(folder: Path, entry: Json) -> bytes:
    """Empty if the file is missing, which loading it will report."""
    path = folder / entry["library"]
    return path.read_bytes() if os.path.isfile(path) else b""


class MainRunner:
    """Does in Python what a module's `call` does, for a library of manifest format 1. It cannot trim its result."""

    def __init__(self, place: ArrayPlace, signature: Signature, main: Callable[..., None]) -> None:
        self._place = place
        self._signature = signature
        self._main = main

    def run(self, arguments: Sequence[Any]) -> list[Array]:
        place = self._place
        tvm_ffi = importlib.import_module("tvm_ffi")
        explain(place, self._signature, arguments)
        plan = self._signature.plan(arguments)
        results = [place.empty(*kind) for kind in plan.results]
        values = *compacted(place, self._signature, arguments), *results, place.scratch(*plan.scratch)
        described = [
            describe(place.address(v), v.shape, dtype_name(v.dtype), place.gpu) if hasattr(v, "shape") else v
            for v in values
        ]
        with tvm_ffi.use_raw_stream(tvm_ffi.device("cpu" if place.is_host else "cuda", place.gpu or 0), place.stream()):
            self._main(*described)
        return results
