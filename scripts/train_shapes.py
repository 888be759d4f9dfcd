"""Trains a small Mask R-CNN on generated shapes, stock and through `accelerate`, and scores both with pycocotools.

Both start from the same weights and see the same images. They sample other anchors and RoIs, as two seeds would.
"""

import argparse
import contextlib
import io
import time
from typing import Any

import numpy as np
import torch
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn
from torchvision.models.detection import MaskRCNN, anchor_utils, backbone_utils, faster_rcnn, mask_rcnn
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign, box_iou, masks_to_boxes

from tvm_vision.pytorch import accelerate

Fields = dict[str, torch.Tensor]

SIDE = 64
SHAPES = "rectangle", "ellipse", "triangle"
BATCH = 4
TEST_IMAGES = 200
CHANNELS = 24


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500, help=f"the number of batches, each of {BATCH} new images")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    print(
        "| Model | Loss in each fifth of the steps | Box mAP | Mask mAP | Seconds |\n| --- | --- | ---: | ---: | ---: |"
    )
    for name, wrap in (("stock", lambda model: model), ("accelerated", accelerate)):
        torch.manual_seed(args.seed)
        model = wrap(small_model().to(args.device))
        start = time.perf_counter()
        losses = train(model, args.steps, np.random.default_rng([args.seed, 0]), args.device)
        seconds = time.perf_counter() - start
        boxes, masks = evaluate(model, np.random.default_rng([args.seed, 1]), args.device)
        curve = ", ".join(f"{part.mean():.3f}" for part in losses.tensor_split(5))
        print(f"| {name} | {curve} | {boxes:.3f} | {masks:.3f} | {seconds:.0f} |", flush=True)


def small_model() -> nn.Module:
    """Two feature maps, at strides of 4 and 8."""
    body = nn.Sequential(_stage(3, 16), _stage(16, 24), _stage(24, 48))
    backbone = backbone_utils.BackboneWithFPN(body, {"1": "0", "2": "1"}, [24, 48], CHANNELS)
    backbone.fpn.extra_blocks = None
    classes = 1 + len(SHAPES)
    return MaskRCNN(
        backbone,
        min_size=SIDE,
        max_size=SIDE,
        rpn_anchor_generator=anchor_utils.AnchorGenerator(((14,), (26,)), ((0.6, 1.0, 1.6),) * 2),
        rpn_pre_nms_top_n_train=100,
        rpn_post_nms_top_n_train=64,
        rpn_post_nms_top_n_test=32,
        rpn_batch_size_per_image=64,
        box_roi_pool=MultiScaleRoIAlign(["0", "1"], 5, 2, canonical_scale=48),
        box_head=faster_rcnn.TwoMLPHead(CHANNELS * 5 * 5, 128),
        box_predictor=faster_rcnn.FastRCNNPredictor(128, classes),
        box_batch_size_per_image=24,
        mask_roi_pool=MultiScaleRoIAlign(["0", "1"], 8, 2, canonical_scale=48),
        mask_head=mask_rcnn.MaskRCNNHeads(CHANNELS, [16, 16], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(16, 16, classes),
    )


def scene(rng: np.random.Generator, device: str) -> tuple[torch.Tensor, Fields]:
    """An image of up to four shapes in any colors, on noise, and its targets. No two shapes overlap."""
    image = torch.from_numpy(rng.uniform(0, 0.3, (3, SIDE, SIDE)).astype("float32"))
    masks = torch.zeros(0, SIDE, SIDE, dtype=torch.bool)
    labels = []
    for label in rng.integers(1, 1 + len(SHAPES), rng.integers(5)).tolist():
        mask = _shape(rng, SHAPES[label - 1])
        if not box_iou(masks_to_boxes(masks), masks_to_boxes(mask)).any():
            image = image.where(~mask, torch.from_numpy(rng.uniform(0.3, 1, (3, 1, 1)).astype("float32")))
            masks = torch.cat([masks, mask])
            labels.append(label)
    boxes = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    target = {"boxes": boxes, "labels": torch.tensor(labels, dtype=torch.int64), "masks": masks.byte()}
    return image.to(device), {name: value.to(device) for name, value in target.items()}


def train(model: nn.Module, steps: int, rng: np.random.Generator, device: str) -> torch.Tensor:
    """An ordinary training loop. It returns each step's loss."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, steps, pct_start=0.1)
    losses = []
    model.train()
    for _ in range(steps):
        images, targets = zip(*(scene(rng, device) for _ in range(BATCH)), strict=True)
        loss = torch.stack(list(model(images, targets).values())).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.detach())
    return torch.stack(losses)


@torch.no_grad()
def evaluate(model: nn.Module, rng: np.random.Generator, device: str) -> tuple[float, float]:
    """COCO's mAP at IoUs from 0.5 to 0.95, of boxes and of masks, on new images."""
    model.eval()
    expected, found = [], []
    for index in range(TEST_IMAGES):
        image, target = scene(rng, device)
        expected += _annotations(index, target)
        found += _annotations(index, model([image])[0])
    with contextlib.redirect_stdout(io.StringIO()):
        return _mean_precision(expected, found, "bbox"), _mean_precision(expected, found, "segm")


def _stage(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(Conv2dNormActivation(inputs, outputs, stride=2), Conv2dNormActivation(outputs, outputs))


def _shape(rng: np.random.Generator, name: str) -> torch.Tensor:
    """bool [1, SIDE, SIDE]."""
    radii = rng.uniform(7, 13) * rng.uniform(0.8, 1.25, (2, 1, 1))
    y, x = (np.mgrid[:SIDE, :SIDE] + 0.5 - rng.uniform(radii, SIDE - radii)) / radii
    is_inside = {
        "rectangle": (abs(x) < 1) & (abs(y) < 1),
        "ellipse": x**2 + y**2 < 1,
        "triangle": (2 * abs(x) < y + 1) & (y < 1),
    }
    return torch.from_numpy(is_inside[name])[None]


def _annotations(image: int, fields: Fields) -> list[dict[str, Any]]:
    annotations = []
    for i, (x1, y1, x2, y2) in enumerate(fields["boxes"].tolist()):
        mask = (fields["masks"][i].view(SIDE, SIDE) > 0.5).cpu().numpy()
        annotation = {
            "image_id": image,
            "category_id": int(fields["labels"][i]),
            "bbox": [x1, y1, x2 - x1, y2 - y1],
            "segmentation": coco_masks.encode(np.asfortranarray(mask, "uint8")),
            "area": int(mask.sum()),
            "iscrowd": 0,
            "score": float(fields["scores"][i]) if "scores" in fields else 1.0,
        }
        annotations.append(annotation)
    return annotations


def _mean_precision(expected: list[dict[str, Any]], found: list[dict[str, Any]], kind: str) -> float:
    evaluation = COCOeval(_data_set(expected), _data_set(found), kind)
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return evaluation.stats[0]


def _data_set(annotations: list[dict[str, Any]]) -> COCO:
    data = COCO()
    data.dataset = {
        "images": [{"id": index, "height": SIDE, "width": SIDE} for index in range(TEST_IMAGES)],
        "categories": [{"id": label} for label in range(1, 1 + len(SHAPES))],
        "annotations": [annotation | {"id": number} for number, annotation in enumerate(annotations, 1)],
    }
    data.createIndex()
    return data


if __name__ == "__main__":
    main()
