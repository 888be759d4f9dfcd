"""Makes many calls of varying size, on the GPU if there is one, and prints the memory in use along the way."""

import argparse

import numpy as np
import psutil
import torch

import tvm_vision as tv
from tvm_vision.selfcheck.samples import clustered_boxes, scores, yolo_head


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=100_000)
    rounds = parser.parse_args().calls // 4
    rng = np.random.default_rng(0)
    arrays = clustered_boxes(rng, 4000), scores(rng, 4000), yolo_head(rng, 40, 3, 6, 8, 8)
    boxes, values, heads = (torch.tensor(a, device="cuda" if torch.cuda.is_available() else "cpu") for a in arrays)
    print("   calls  process MB  GPU MB")
    for done in range(1, rounds + 1):
        n = int(rng.integers(1, 4000))
        iou = rng.random()
        tv.nms(boxes[:n], values[:n], iou)
        tv.multiclass_nms(boxes[None, :n], values[None, :n, None], iou, max_output=n // 10)
        tv.topk(values[None, :n], n // 2)
        tv.region(heads[: n // 100], rng.random((3, 2)))
        if done % max(rounds // 5, 1) == 0:
            reserved = torch.cuda.memory_reserved()
            print(f"{4 * done:8} {psutil.Process().memory_info().rss / 1e6:11.0f} {reserved / 1e6:7.0f}")


if __name__ == "__main__":
    main()
