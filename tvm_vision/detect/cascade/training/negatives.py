"""Hard negative mining: finding negatives that the stages so far accept."""

from collections.abc import Sequence

import numpy as np

from tvm_vision.api.call import call
from tvm_vision.detect.cascade.detector import Cascade, scan_image
from tvm_vision.runtime.place import Place

_SCALE = 1.2
_MIN_IMAGES = 64
"""Negatives come from at least this many images, even if fewer would give enough."""


def passing(place: Place, cascade: Cascade, patches: np.ndarray) -> np.ndarray:
    return patches[place.to_numpy(cascade.classify(place.from_numpy(patches)))]


def draw(patches: np.ndarray, wanted: int, rng: np.random.Generator) -> np.ndarray:
    return patches[rng.permutation(len(patches))[:wanted]]


def mine(
    place: Place, cascade: Cascade, images: Sequence[np.ndarray], wanted: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to `wanted` of the detector's false alarms, spread as evenly over the images as they allow."""
    width, height = cascade.window
    found = np.empty((0, height, width), "uint8")
    rounds = np.empty(0, int)
    for seen, number in enumerate(rng.permutation(len(images)), 1):
        # Images contribute round-robin, so none can give more windows than the last round that is still needed.
        candidates = _false_alarms(
            place, cascade, images[number], rounds[-1] + 1 if len(found) == wanted else wanted, rng
        )
        found = np.concatenate([found, candidates])
        rounds = np.concatenate([rounds, np.arange(len(candidates))])
        first = np.argsort(rounds, kind="stable")[:wanted]
        found = found[first]
        rounds = rounds[first]
        if len(found) == wanted and seen >= _MIN_IMAGES:
            break
    return found


def _false_alarms(
    place: Place, cascade: Cascade, image: np.ndarray, wanted: int, rng: np.random.Generator
) -> np.ndarray:
    """Up to `wanted` windows, in random order. They are cut from the pyramid, so they are what the detector saw."""
    patches = [np.empty((0, *cascade.window[::-1]), "uint8")]
    for scan, atlas, hits in scan_image(place, cascade, place.from_numpy(image), _SCALE):
        origins = scan.sample(hits, wanted, rng)
        patches.append(
            place.to_numpy(call(place, "crop_windows", atlas, place.from_numpy(origins), *cascade.window)[0])
        )
    return draw(np.concatenate(patches), wanted, rng)
