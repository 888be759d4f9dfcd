"""The steps on either side of a detector's network, for each family of models.

    images = to_place(images, place, partial(rows_read, input_wh, preprocessing))
    x = preprocess(images, input_wh, preprocessing, "bgr")
    outputs = network(x)
    found = Decoder(layout, input_wh, preprocessing.letterbox)(outputs, image_wh, Selection())

A `Layout` says how to read the outputs, and has the family's `preprocessing`. `identify` finds it for an unknown model.
Only `to_place` and `to_host` may synchronize, so a CUDA graph can capture the other steps.
"""

from .decoding import Decoder, Selection
from .identify import identify
from .layout import FAMILIES, TASKS, Claims, Layout
from .preprocessing import Preprocessing, preprocess, rows_read
from .transfers import item, to_host, to_place

__all__ = ["FAMILIES", "TASKS", "Claims", "Decoder", "Layout", "Preprocessing", "Selection"]
__all__ += ["identify", "item", "preprocess", "rows_read", "to_host", "to_place"]
