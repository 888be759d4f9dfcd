"""Images into a batch, and results back to each image's own pixels, as `GeneralizedRCNNTransform` does it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tvm_vision.api.rcnn.rois import paste_masks
from tvm_vision.pytorch.cuda_graphs import Tensors

from .parts import has_hooks, is_stock

_MOST_CONSTANTS = 256


class Constants:
    """A cache of small tensors. Each stream has its own, because an upload is ordered only within its stream."""

    def __init__(self) -> None:
        self._cached = functools.lru_cache(_MOST_CONSTANTS)(_uploaded)

    def on(self, device: torch.device) -> Callable[..., torch.Tensor]:
        """A function from nested tuples and a type to a tensor, for use on the current stream."""
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
        return functools.partial(self._cached, device, stream)


class Images:
    """The input of one inference call. Only `restore` synchronizes."""

    def __init__(self, transform: Any, images: list[torch.Tensor], constants: Constants) -> None:
        self._transform = transform
        self._constant = constants.on(images[0].device)
        self._original_hw = [tuple(image.shape[1:]) for image in images]
        if overrides_forward(transform):
            self.batch, self._resized_hw = unpacked(transform(images, None)[0])
        else:
            self.batch, self._resized_hw = preprocess(transform, images, self._constant)
        self.sizes = self._constant(tuple((width, height) for height, width in self._resized_hw), torch.int32)
        """[B, 2]: the width and height that each image has in the batch."""
        self.tallest = max(height for height, _ in self._resized_hw)

    def restore(self, padded: Tensors) -> list[Tensors]:
        """From fields [B, M, ...] and their `count` [B], each image's own rows, in its own pixels."""
        fields = _in_stock_form(padded, self.batch.dtype)
        if not is_stock(self._transform, "postprocess"):
            results = _trimmed(fields, padded["count"])
            return self._transform.postprocess(results, self._resized_hw, self._original_hw)
        pairs = zip(self._original_hw, self._resized_hw, strict=True)
        ratios = tuple(((old[1] / new[1], old[0] / new[0]) * 2,) for old, new in pairs)
        zoom = self._constant(ratios, torch.float32)
        boxes = padded["boxes"] * zoom
        fields["boxes"] = boxes.to(self.batch.dtype)
        if "keypoints" in fields:
            fields["keypoints"][..., :2] *= zoom[..., None, :2]
        results = _trimmed(fields, padded["count"])
        if "masks" in fields:
            for result, own_boxes, (height, width) in zip(results, boxes, self._original_hw, strict=True):
                masks = result["masks"][:, 0]
                pasted = paste_masks(masks, own_boxes[: len(masks)], (width, height))
                result["masks"] = pasted[:, None].to(self.batch.dtype)
        return results


def overrides_forward(transform: Any) -> bool:
    return has_hooks(transform) or not is_stock(transform, "forward")


def preprocess(
    transform: Any, images: list[torch.Tensor], constant: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    """The batch, and each image's (height, width) in it. Steps that the transform has overridden are its own."""
    resized = [transform.resize(_normalized(transform, image, constant), None)[0] for image in images]
    sizes = [(image.shape[-2], image.shape[-1]) for image in resized]
    return transform.batch_images(resized, size_divisible=transform.size_divisible), sizes


def unpacked(image_list: Any) -> tuple[torch.Tensor, list[tuple[int, int]]]:
    """The same, from torchvision's `ImageList`."""
    return image_list.tensors, [(int(height), int(width)) for height, width in image_list.image_sizes]


def checked(images: Any) -> list[torch.Tensor]:
    if not isinstance(images, (Sequence, torch.Tensor)) or not len(images):
        raise TypeError("images: expected a list of at least one tensor [C, H, W]")
    images = list(images)
    for i, image in enumerate(images):
        if not isinstance(image, torch.Tensor):
            raise TypeError(f"images[{i}]: expected a tensor, got {type(image).__name__}")
        if image.ndim != 3 or not image.numel():
            raise ValueError(f"images[{i}]: expected shape [C, H, W] with no size of 0, got {list(image.shape)}")
    return images


def _normalized(transform: Any, image: torch.Tensor, constant: Callable[..., torch.Tensor]) -> torch.Tensor:
    """The stock method uploads the mean and the deviation for every image, and synchronizes each time."""
    statistics = transform.image_mean, transform.image_std
    if not is_stock(transform, "normalize") or any(map(torch.is_tensor, statistics)):
        return transform.normalize(image)
    if not image.is_floating_point():
        raise TypeError(f"images: expected tensors of floats, got {image.dtype}")
    mean, std = (constant(tuple(((float(x),),) for x in values), image.dtype) for values in statistics)
    return (image - mean) / std


def _in_stock_form(padded: Tensors, dtype: torch.dtype) -> Tensors:
    """The fields with torchvision's names, order and shapes. Masks are not pasted yet."""
    fields = {name: value for name, value in padded.items() if name != "count"}
    fields["scores"] = padded["scores"].to(dtype)
    fields["labels"] = padded["labels"].long()
    if "masks" in fields:
        fields["masks"] = padded["masks"][:, :, None]
    if "keypoints" in fields:
        points, scores = padded["keypoints"].float().split(2, -1)
        fields["keypoints"] = torch.cat([points, torch.ones_like(scores)], -1)
        fields["keypoints_scores"] = scores[..., 0].contiguous()
    return fields


def _trimmed(fields: Tensors, counts: torch.Tensor) -> list[Tensors]:
    return [{name: value[i, :count] for name, value in fields.items()} for i, count in enumerate(counts.tolist())]


def _uploaded(device: torch.device, stream: int | None, values: tuple[Any, ...], dtype: torch.dtype) -> torch.Tensor:
    """It goes through pinned memory, because an ordinary copy would synchronize."""
    with torch.inference_mode(False):  # A later training step may save it for its backward pass.
        on_host = torch.tensor(values, dtype=dtype, device="cpu")
        return on_host if stream is None else on_host.pin_memory().to(device, non_blocking=True)
