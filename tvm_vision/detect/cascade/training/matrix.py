"""The feature matrix: every feature's value on every sample, sorted once for each stage and kept on the device."""

from typing import NamedTuple

import numpy as np

from tvm_vision.api.call import call
from tvm_vision.api.sliding_window.integral import integral_image
from tvm_vision.api.sort.sorting import argsort
from tvm_vision.runtime.place import Array, Place

_WORKING_BYTES = 28
"""For each value of the chunk that is being sorted: the value, its index, its rank and the sort's scratch."""
_CHUNK_VALUES = 1 << 26


class Split(NamedTuple):
    feature: int
    rank: int
    """How many samples lie below the threshold."""
    polarity: int


class SortedMatrix:
    """Chunks of features are kept as far as `memory` bytes allow. The rest are computed and sorted in each round."""

    def __init__(
        self, place: Place, patches: np.ndarray, labels: np.ndarray, features: np.ndarray, memory: int
    ) -> None:
        self._place = place
        self._features = features
        self._labels = place.from_numpy(labels.astype("uint8"))
        pixels = place.from_numpy(patches)
        self._integrals = [
            integral_image(pixels, squared=squared, dtype="int32", channels_last=False) for squared in (False, True)
        ]
        self._rank_dtype = "int16" if len(patches) <= 1 << 15 else "int32"
        length = max(min(memory // 4 // _WORKING_BYTES, _CHUNK_VALUES) // len(patches), 1)
        self._starts = range(0, len(features), length)
        self._chunks = [place.from_numpy(features[start : start + length]) for start in self._starts]
        kept_chunks = max(memory // (length * len(patches)) - _WORKING_BYTES, 0) // np.dtype(self._rank_dtype).itemsize
        self._kept = [self._ranks(chunk) for chunk in self._chunks[:kept_chunks]]

    def best_split(self, weights: np.ndarray) -> Split:
        """The stump with the least weighted error, on the first feature that has it."""
        place = self._place
        on_device = self._place.from_numpy(weights)
        stumps = []
        for number, chunk in enumerate(self._chunks):
            ranks = self._kept[number] if number < len(self._kept) else self._ranks(chunk)
            stumps.append(call(place, "ranked_stumps", ranks, self._labels, on_device, rank_dtype=self._rank_dtype))
        feature = int(np.concatenate([place.to_numpy(errors) for *_, errors in stumps]).argmin())
        number, within = divmod(feature, self._starts.step)
        rank, polarity = (int(place.to_numpy(field)[within]) for field in stumps[number][:2])
        return Split(feature, rank, polarity)

    def values(self, feature: int) -> np.ndarray:
        """float32 [N], exactly as the detector will compute them."""
        return self._place.to_numpy(self._values(self._place.from_numpy(self._features[feature : feature + 1])))[0]

    def _values(self, features: Array) -> Array:
        return call(self._place, "normalised_features", *self._integrals, features)[0]

    def _ranks(self, features: Array) -> Array:
        values = self._values(features)
        order = argsort(values, index_dtype="int32")
        return call(self._place, "pack_ranks", values, order, rank_dtype=self._rank_dtype)[0]
