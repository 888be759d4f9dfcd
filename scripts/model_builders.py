"""torchvision's detectors with seeded random weights, scaled so that their scores are spread as a trained model's are.

Nothing is downloaded. With torchvision's own initialization, the scores would all be alike, and either all boxes or
none would reach NMS.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

_HEIGHT, _WIDTH = 800, 1216
_PROPOSALS, _DETECTIONS = 1000, 100
"""torchvision's default limits, on which the box head and the mask head run."""


class Target(NamedTuple):
    """The statistics that a last layer's outputs are given."""

    layer: torch.nn.Module
    std: float
    mean: Any = 0
    """A number, one for each channel, or a function from the centered outputs [channels, samples] to those."""


def _background(logits: torch.Tensor) -> torch.Tensor:
    """Raises class 0 until about 0.3 other classes for each box score over 0.05."""
    means = torch.zeros(len(logits), device=logits.device)
    means[0] = logits[1:].flatten().topk(logits.shape[1] * 3 // 10).values[-1] + 3
    return means


def _rcnn(model: Any) -> Iterator[Target]:
    yield Target(model.rpn.head.cls_logits, 2, -3)
    yield Target(model.rpn.head.bbox_pred, 0.2)
    yield Target(model.roi_heads.box_predictor.cls_score, 2, _background)
    yield Target(model.roi_heads.box_predictor.bbox_pred, 1)
    if model.roi_heads.has_mask():
        yield Target(model.roi_heads.mask_predictor.mask_fcn_logits, 3)


def _retinanet(model: Any) -> Iterator[Target]:
    yield Target(model.head.classification_head.cls_logits, 1.2, -7.5)
    yield Target(model.head.regression_head.bbox_reg, 0.2)


def _fcos(model: Any) -> Iterator[Target]:
    yield Target(model.head.classification_head.cls_logits, 1.2, -6.5)
    yield Target(model.head.regression_head.bbox_reg, 1, 3)
    yield Target(model.head.regression_head.bbox_ctrness, 1)


def _ssdlite(model: Any) -> Iterator[Target]:
    mostly_background = ([9.0] + [0.0] * 90) * 6  # 91 classes for each of a cell's 6 anchors.
    for level in model.head.classification_head.module_list:
        yield Target(level[1], 1.5, mostly_background)
    for level in model.head.regression_head.module_list:
        yield Target(level[1], 1)


FAMILIES: dict[str, tuple[Callable[..., Any], Callable[[Any], Iterator[Target]]]] = {
    "fasterrcnn": (detection.fasterrcnn_resnet50_fpn, _rcnn),
    "maskrcnn": (detection.maskrcnn_resnet50_fpn, _rcnn),
    "retinanet": (detection.retinanet_resnet50_fpn, _retinanet),
    "fcos": (detection.fcos_resnet50_fpn, _fcos),
    "ssdlite": (detection.ssdlite320_mobilenet_v3_large, _ssdlite),
}


def random_image(seed: int = 0) -> torch.Tensor:
    """float32 [3, 800, 1216] from 0 to 1, with detail at two scales."""
    generator = torch.Generator().manual_seed(seed)

    def noise(grain: int) -> torch.Tensor:
        coarse = torch.randn(1, 3, _HEIGHT // grain + 1, _WIDTH // grain + 1, generator=generator)
        return torch.nn.functional.interpolate(coarse, (_HEIGHT, _WIDTH), mode="bilinear")[0]

    return (0.5 + 0.2 * noise(32) + 0.1 * noise(4)).clamp(0, 1)


@torch.no_grad()
def build(name: str, device: str) -> torch.nn.Module:
    """In evaluation mode. SSDlite resizes images to 320 x 320, and the others keep those of `random_image` whole."""
    torch.manual_seed(0)
    constructor, targets = FAMILIES[name]
    sizes = {} if name == "ssdlite" else {"min_size": _HEIGHT, "max_size": _WIDTH}
    model = constructor(weights=None, weights_backbone=None, **sizes).to(device).eval()
    # SSDlite's last feature map is one cell, so its statistics need more images.
    samples = [random_image(100 + i).to(device) for i in range(16 if name == "ssdlite" else 2)]
    _calibrate_batch_norms(model, samples)
    for target in targets(model):
        _rescale(model, samples, target)
    return model


def layers_only(model: Any, image: torch.Tensor) -> Callable[[], Any]:
    """A function that runs the model's backbone and heads, on as many boxes as its limits allow, and nothing else."""
    batch = model.transform([image])[0].tensors
    heads = getattr(model, "roi_heads", None)
    if heads is None:
        return lambda: model.head(list(model.backbone(batch).values()))
    for_boxes = torch.rand(_PROPOSALS, 256, 7, 7, device=image.device)
    for_masks = torch.rand(_DETECTIONS, 256, 14, 14, device=image.device)

    def run() -> None:
        model.rpn.head(list(model.backbone(batch).values()))
        heads.box_predictor(heads.box_head(for_boxes))
        if heads.has_mask():
            heads.mask_predictor(heads.mask_head(for_masks))

    return run


@torch.no_grad()
def for_fine_tuning(name: str, images: list[torch.Tensor]) -> torch.nn.Module:
    """In training mode, as torchvision fine-tunes: new heads, frozen batch norms, and a fixed stem and first stage.

    It keeps the size of these images, and lives on their device.
    """
    torch.manual_seed(0)
    min_size, max_size = sorted(images[0].shape[1:])
    with images[0].device:
        model = FAMILIES[name][0](weights=None, weights_backbone=None, min_size=min_size, max_size=max_size).eval()
    body = model.backbone.body
    _calibrate_batch_norms(body, model.transform(images)[0].tensors)
    for path, norm in list(body.named_modules()):
        if isinstance(norm, torch.nn.BatchNorm2d):
            frozen = FrozenBatchNorm2d(norm.num_features).to(images[0].device)
            frozen.load_state_dict(norm.state_dict())
            body.set_submodule(path, frozen)
    body.conv1.requires_grad_(False)
    body.layer1.requires_grad_(False)
    return model.train()


def random_targets(image: torch.Tensor, count: int, seed: int = 0) -> dict[str, torch.Tensor]:
    """Boxes with sides from 2% to 60% of the image's, uniform in their logarithm, and masks that fill them."""
    generator = torch.Generator().manual_seed(seed)
    height, width = image.shape[1:]
    sides = 0.02 * 30 ** (
        0.8 * torch.rand(count, 1, generator=generator) + 0.2 * torch.rand(count, 2, generator=generator)
    )
    corners = torch.rand(count, 2, generator=generator) * (1 - sides)
    boxes = (torch.cat([corners, corners + sides], 1) * torch.tensor([width, height] * 2)).to(image.device)
    x1, y1, x2, y2 = boxes.T[..., None]
    rows, columns = (torch.arange(size, device=image.device) for size in (height, width))
    masks = ((y1 <= rows) & (rows < y2))[:, :, None] & ((x1 <= columns) & (columns < x2))[:, None]
    labels = torch.randint(1, 91, (count,), generator=generator).to(image.device)
    return {"boxes": boxes, "labels": labels, "masks": masks.byte()}


def _calibrate_batch_norms(model: torch.nn.Module, samples: Any) -> None:
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
    model(samples)
    model.eval()


def _rescale(model: torch.nn.Module, samples: list[torch.Tensor], target: Target) -> None:
    layer, outputs = target.layer, []
    with layer.register_forward_hook(lambda _, __, output: outputs.append(output.transpose(0, 1).flatten(1))):
        model(samples)
    values = torch.cat(outputs, 1)
    means = values.mean(1)
    centered = values - means[:, None]
    gain = target.std / centered.std()
    wanted = target.mean(centered * gain) if callable(target.mean) else torch.tensor(target.mean, device=values.device)
    layer.weight *= gain
    layer.bias.copy_((layer.bias - means) * gain + wanted)
