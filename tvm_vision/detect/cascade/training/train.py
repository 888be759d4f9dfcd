"""The public function, which checks its arguments and starts a `Trainer`."""

import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from tvm_vision.api import checks
from tvm_vision.api.kinds import Array
from tvm_vision.detect.cascade.detector import Cascade, check_image
from tvm_vision.detect.cascade.model import MAX_SIDE, MIN_SIDE
from tvm_vision.runtime.places import place_of
from tvm_vision.runtime.signature import MAX_ELEMENTS

from .checkpoint import Checkpoint
from .trainer import Settings, Trainer


def train_cascade(
    positives: Array,
    negatives: Array | Sequence[Array],
    *,
    stages: int = 20,
    hit_rate: float = 0.995,
    false_alarm_rate: float = 0.5,
    max_stumps: int = 200,
    negatives_per_stage: int | None = None,
    max_features: int | None = None,
    memory: int = 4 << 30,
    seed: int = 0,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> Cascade:
    """Trains a cascade of boosted stumps, on the device where `positives` live.

    Each stage trains on the positives and negatives that pass the stages before it.

    Args:
        positives: uint8 [N, H, W]: patches of the object. W x H becomes the cascade's window.
        negatives: uint8 [M, H, W], or a list of larger images without the object, to be searched for false alarms.
        stages: The most stages. Training stops early when no negative passes, or a stage can reject none.
        hit_rate: The fraction of its positives that each stage passes.
        false_alarm_rate: A stage gets stumps until it passes at most this fraction of its negatives.
        max_stumps: A stage that has this many ends, whatever its false-alarm rate.
        negatives_per_stage: The most negatives that a stage trains on. None means all of the patches; from images,
            twice the positives and at least 1,000.
        max_features: Stumps are chosen among a random sample of this many features, which is faster. None means all.
        memory: The bytes that the sorted features may take. It changes only the speed.
        seed: The same data and seed give the same cascade, on CPU and GPU.
        checkpoint: A JSON file, written after each stump, that a later call resumes from. One that was made with other
            data or options is refused; `stages`, `memory` and `progress` may change.
        progress: Whether to show a progress bar, and a line for each stage, on standard error.
    """
    place = place_of(positives, "positives")
    positives = place.to_numpy(checks.tensor(place, "positives", positives, ("uint8",), "N", "H", "W")[0])
    count, height, width = positives.shape
    if not (count and min(width, height) >= MIN_SIDE and max(width, height) <= MAX_SIDE):
        raise ValueError(
            f"positives: expected one or more patches with sides from {MIN_SIDE} to {MAX_SIDE}, "
            f"got shape {list(positives.shape)}"
        )
    negatives = _take_negatives(negatives, (height, width))
    if negatives_per_stage is None:
        negatives_per_stage = max(2 * count, 1000) if isinstance(negatives, list) else max(len(negatives), 1)
    settings = Settings(
        _rate("hit_rate", hit_rate, lambda rate: 0 < rate <= 1, "above 0 and at most 1"),
        _rate("false_alarm_rate", false_alarm_rate, lambda rate: 0 <= rate < 1, "of at least 0 and below 1"),
        checks.integer("max_stumps", max_stumps, 1),
        checks.integer("negatives_per_stage", negatives_per_stage, 1),
        MAX_ELEMENTS if max_features is None else checks.integer("max_features", max_features, 1),
        checks.integer("seed", seed, most=math.inf),
    )
    stages = checks.integer("stages", stages, 1)
    memory = checks.integer("memory", memory, 1, math.inf)
    arrays = [positives, *negatives] if isinstance(negatives, list) else [positives, negatives]
    saved = None if checkpoint is None else Checkpoint(Path(checkpoint), attrs.asdict(settings), arrays)
    return Trainer(place, positives, negatives, settings, memory, saved, bool(progress)).train(stages)


def _rate(name: str, value: Any, is_valid: Callable[[float], bool], expected: str) -> float:
    if not is_valid(rate := checks.real(name, value)):
        raise ValueError(f"{name}: expected a number {expected}, got {rate}")
    return rate


def _take_negatives(negatives: Any, patch_shape: tuple[int, int]) -> np.ndarray | list[np.ndarray]:
    """On the host: an array of patches, or a list of images."""
    if isinstance(negatives, list | tuple):
        places = [place_of(image, f"negatives[{i}]") for i, image in enumerate(negatives)]
        return [
            place.to_numpy(check_image(place, f"negatives[{i}]", image))
            for i, (place, image) in enumerate(zip(places, negatives, strict=True))
        ]
    place = place_of(negatives, "negatives")
    return place.to_numpy(checks.tensor(place, "negatives", negatives, ("uint8",), "M", *patch_shape)[0])
