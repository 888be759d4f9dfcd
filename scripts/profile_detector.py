"""How much of a whole ONNX detector's time is the network, and how much is our letterbox, decoding and NMS."""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from tvm_vision.cli.devices import choose_place
from tvm_vision.cli.images import read_image
from tvm_vision.detect.onnx_model import OnnxDetector

_SECONDS = 1.5
_PROFILED_CALLS = 20


def median_time(call: Callable[[], object], wait: Callable[[], object]) -> float:
    """In microseconds, waiting for the device after each call."""
    times: list[float] = []
    while len(times) < 5 or sum(times) < _SECONDS:
        start = time.perf_counter()
        call()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def kernel_times(call: Callable[[], object], wait: Callable[[], object]) -> dict[str, float]:
    """Each CUDA kernel's or copy's microseconds in one call."""
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_CALLS):
            call()
        wait()
    return {e.key: e.device_time_total / _PROFILED_CALLS for e in profiler.key_averages() if e.device_time_total}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--target", default="cuda")
    parser.add_argument("--score-threshold", type=float, default=0.25)
    args = parser.parse_args()
    detector, image = OnnxDetector(args.model, args.target), read_image(args.image)
    (pixels, _), wait, network = detector.inputs(image), detector.device.sync, detector.machine["main"]
    on_device = choose_place(args.target)[0].from_numpy(image)
    calls: dict[str, Callable[[], object]] = {
        "network alone": lambda: network(pixels),
        "from an image on the device": lambda: detector(on_device, args.score_threshold),
        "from an image on the host": lambda: detector(image, args.score_threshold),
    }
    for name, call in calls.items():
        print(f"{name:32} {median_time(call, wait):10.1f} us")
    if args.target.startswith("cuda"):
        kernels, theirs = (
            kernel_times(call, wait) for call in (calls["from an image on the device"], calls["network alone"])
        )
        ours = {name: spent for name, spent in kernels.items() if name not in theirs}
        for name, spent in (*ours.items(), ("all kernels", sum(kernels.values()))):
            print(f"{name:32} {spent:10.1f} us")
        print(f"our share of the kernels' time: {sum(ours.values()) / sum(kernels.values()):.2%}")


if __name__ == "__main__":
    main()
