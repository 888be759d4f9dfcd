"""Times a training step of torchvision's detectors: stock, their layers alone, and through `accelerate`.

A step is the forward and the backward pass, on two images of 800 x 1216 in float32. Times are in milliseconds.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import model_builders
import torch
from benchmarks.timing import Call, interleaved_medians, peak_bytes
from torch.utils._pytree import tree_leaves

from tvm_vision.pytorch import accelerate

NAMES = "fasterrcnn", "maskrcnn", "retinanet"
TARGET_COUNTS = 7, 100
HEADINGS = "Model", "Targets", "Stock", "Layers alone", "Ours", "Stock peak MB", "Ours"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="time only these models")
    parser.add_argument("--steps", type=int, default=15, help="the number of steps behind each median")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch sees no CUDA device")
    if unknown := set(args.names) - set(NAMES):
        sys.exit(f"unknown model {min(unknown)!r}; they are: {', '.join(NAMES)}")
    images = [model_builders.random_image(seed).cuda() for seed in range(2)]
    _print_row(HEADINGS)
    _print_row(["---", *["---:"] * len(HEADINGS[1:])])
    for name in args.names or NAMES:
        model = model_builders.for_fine_tuning(name, images)
        for count in TARGET_COUNTS:
            _print_row([name, count, *measure(steps_of(model, images, count), args.steps)])


def steps_of(model: Any, images: list[torch.Tensor], count: int) -> dict[str, Call]:
    targets = [model_builders.random_targets(image, count, seed) for seed, image in enumerate(images)]
    if not (hasattr(model, "roi_heads") and model.roi_heads.has_mask()):
        targets = [{"boxes": target["boxes"], "labels": target["labels"]} for target in targets]
    parameters = list(model.parameters())

    def step(run: Callable[..., Any], *arguments: Any) -> None:
        run(*arguments)
        for parameter in parameters:
            parameter.grad = None

    return {
        "stock": functools.partial(step, _backpropagate, model, images, targets),
        "layers": functools.partial(step, LayersAlone(model, images, targets)),
        "ours": functools.partial(step, _backpropagate, accelerate(model), images, targets),
    }


def measure(steps: dict[str, Call], repeats: int) -> Iterator[str]:
    for microseconds in interleaved_medians(steps, torch.cuda.synchronize, repeats).values():
        yield f"{microseconds / 1e3:.1f}"
    for name in ("stock", "ours"):
        yield f"{peak_bytes(steps[name]) / 1e6:,.0f}"


class LayersAlone:
    """The backbone and the heads, on what one stock step pooled. The backward pass starts from fixed gradients."""

    def __init__(self, model: Any, images: list[torch.Tensor], targets: list[dict[str, torch.Tensor]]) -> None:
        self._model = model
        self._batch = model.transform(images)[0].tensors
        self._pooled: dict[str, torch.Tensor] = {}
        pools = {name: getattr(getattr(model, "roi_heads", None), f"{name}_roi_pool", None) for name in ("box", "mask")}
        hooks = [
            pool.register_forward_hook(functools.partial(self._keep, name)) for name, pool in pools.items() if pool
        ]
        with torch.no_grad():
            model(images, targets)
            self._gradients = [torch.full_like(output, 1e-4) for output in self._outputs()]
        for hook in hooks:
            hook.remove()

    def __call__(self) -> None:
        torch.autograd.backward(self._outputs(), self._gradients)

    def _keep(self, name: str, pool: Any, inputs: Any, pooled: torch.Tensor) -> None:
        self._pooled[name] = pooled

    def _outputs(self) -> list[torch.Tensor]:
        model = self._model
        features = list(model.backbone(self._batch).values())
        outputs = [(model.rpn if self._pooled else model).head(features)]
        for name, pooled in self._pooled.items():
            hidden = getattr(model.roi_heads, f"{name}_head")(pooled.detach().requires_grad_())
            outputs.append(getattr(model.roi_heads, f"{name}_predictor")(hidden))
        return tree_leaves(outputs)


def _backpropagate(model: Any, images: list[torch.Tensor], targets: list[dict[str, torch.Tensor]]) -> None:
    total: Any = sum(model(images, targets).values())
    total.backward()


def _print_row(cells: Any) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
