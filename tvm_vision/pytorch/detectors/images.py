"""Images into a batch, and padded results back to each image, as `GeneralizedRCNNTransform` takes them."""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from tvm_vision.api import checks
from tvm_vision.api.rcnn.rois import paste_masks

Fields = dict[str, torch.Tensor]


class Images:
    """The input of one call. Only `restore` waits for the GPU."""

    def __init__(self, transform: Any, images: Iterable[torch.Tensor]) -> None:
        self._shapes = [tuple(image.shape[1:]) for image in images]
        resized = [transform.resize(_normalised(transform, image))[0] for image in images]
        self.batch = transform.batch_images(resized, size_divisible=transform.size_divisible)
        self._sizes = tuple((image.shape[2], image.shape[1]) for image in resized)
        self.sizes = _constant(self._sizes, torch.int32, self.batch.device)
        """[B, 2]: the width and height that each image has in the batch."""
        self.tallest = max(height for _, height in self._sizes)

    def restore(self, padded: Fields) -> list[Fields]:
        """From fields [B, M, ...] and their `count` [B], each image's own rows, in its own pixels."""
        pairs = zip(self._shapes, self._sizes, strict=True)
        ratios = tuple(((shape[1] / size[0], shape[0] / size[1]) * 2,) for shape, size in pairs)
        zoom, dtype = _constant(ratios, torch.float32, self.batch.device), self.batch.dtype
        fields = {name: value for name, value in padded.items() if name != "count"}
        boxes = padded["boxes"] * zoom
        fields.update(boxes=boxes.to(dtype), scores=padded["scores"].to(dtype), labels=padded["labels"].long())
        if "keypoints" in fields:
            points, heights = padded["keypoints"].float().split(2, -1)
            fields["keypoints"] = torch.cat([points * zoom[..., None, :2], torch.ones_like(heights)], -1)
            fields["keypoints_scores"] = heights[..., 0].contiguous()
        results = []
        for b, count in enumerate(padded["count"].tolist()):
            results.append(own := {name: value[b, :count] for name, value in fields.items()})
            if "masks" in own:
                own["masks"] = paste_masks(own["masks"], boxes[b, :count], self._shapes[b][::-1])[:, None].to(dtype)
        return results


def checked(images: Any) -> list[torch.Tensor]:
    if not isinstance(images, (list, tuple, torch.Tensor)) or not len(images):
        raise TypeError("images: expected a list of at least one tensor [C, H, W]")
    images = list(images)
    for i, image in enumerate(images):
        if not (isinstance(image, torch.Tensor) and image.is_floating_point()):
            raise TypeError(f"images[{i}]: expected a tensor of floats, got {getattr(image, 'dtype', type(image))}")
        if image.ndim != 3 or not image.numel():
            raise ValueError(f"images[{i}]: expected shape [C, H, W] with no size of 0, got {list(image.shape)}")
        checks.detached(f"images[{i}]", image)
    return images


def _normalised(transform: Any, image: torch.Tensor) -> torch.Tensor:
    mean, deviation = (
        _constant(tuple(((float(value),),) for value in values), image.dtype, image.device)
        for values in (transform.image_mean, transform.image_std)
    )
    return (image - mean) / deviation


@functools.lru_cache(maxsize=256)
def _constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It goes through pinned memory, because an ordinary copy would wait for the GPU."""
    on_host = torch.tensor(values, dtype=dtype, device="cpu")
    return on_host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else on_host
