"""Times Relay's own operators beside the same graphs after `UseVisionOps`, at the sizes of scripts/benchmark.py.

Run it with the Python that has Relay, on a folder of compiled operators: see docs/relay.md. `build` needs no GPU.
"""

import argparse
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tvm
from relay_workloads import WORKLOADS, Arrays, Workload
from tvm import relay
from tvm.contrib import graph_executor

import tvm_vision as tv

_SIDES = "relay", "ours"
_SECONDS = 0.1
"""For the timed runs of one graph."""
_LEAST_RUNS, _MOST_RUNS = 3, 200


def graph_path(folder: Path, workload: Workload, side: str) -> Path:
    return folder / f"{re.sub(r'[^A-Za-z0-9]+', '_', workload.name)}.{side}.so"


def build(workload: Workload, ops: tv.relay.Library, target: tvm.target.Target, folder: Path) -> None:
    inputs = [relay.var(f"x{i}", shape=shape, dtype=dtype) for i, (shape, dtype) in enumerate(workload.types)]
    stock = tvm.IRModule.from_expr(relay.Function(inputs, workload.call(*inputs)))
    # That pass breaks this build of TVM's LLVM code for some of Relay's operators. LLVM does the same work itself.
    disabled = ["tir.CommonSubexprElimTIR"] if target.kind.name == "llvm" else []
    with target:
        replaced = tv.relay.UseVisionOps(ops)(stock)
    for side, module in zip(_SIDES, (stock, replaced), strict=True):
        with tvm.transform.PassContext(opt_level=3, disabled_pass=disabled):
            relay.build(module, target).export_library(graph_path(folder, workload, side))


def microseconds(executor: graph_executor.GraphModule, device: tvm.runtime.Device) -> float:
    """The median of single runs. TVM's evaluator warms up first, and on CUDA it times with events."""
    estimate = executor.module.time_evaluator("run", device, number=1)().mean
    runs = min(max(int(_SECONDS / estimate), _LEAST_RUNS), _MOST_RUNS)
    return executor.module.time_evaluator("run", device, number=1, repeat=runs)().median * 1e6


def measure(
    workload: Workload, executor: graph_executor.GraphModule, device: tvm.runtime.Device, arrays: dict[str, np.ndarray]
) -> tuple[float, Arrays]:
    executor.set_input(**arrays)
    time = microseconds(executor, device)
    return time, workload.defined(*(executor.get_output(i).numpy() for i in range(executor.get_num_outputs())))


def rows(workload: Workload, device: tvm.runtime.Device, folder: Path) -> Iterator[str]:
    libraries = [tvm.runtime.load_module(str(graph_path(folder, workload, side))) for side in _SIDES]
    stock, ours = (graph_executor.GraphModule(library["default"](device)) for library in libraries)
    for note, make in workload.inputs.items():
        arrays = {f"x{i}": array for i, array in enumerate(make(np.random.default_rng(0)))}
        our_time, our_results = measure(workload, ours, device, arrays)
        try:
            time, results = measure(workload, stock, device, arrays)
        except tvm.TVMError:  # Relay's sort exceeds CUDA's largest grid at some sizes.
            yield f"| {workload.name}{note} | fails | {our_time:,.0f} | | |"
            continue
        verdict = "equal" if all(map(are_equal, results, our_results)) else "differ"
        yield f"| {workload.name}{note} | {time:,.0f} | {our_time:,.0f} | {time / our_time:.1f}x | {verdict} |"


def are_equal(a: np.ndarray, b: np.ndarray) -> bool:
    """Floats may differ by rounding."""
    is_exact = np.array_equal(a, b)
    return is_exact or (a.shape == b.shape and a.dtype.kind == "f" and np.allclose(a, b, rtol=1e-5, atol=5e-4))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=("build", "run"))
    parser.add_argument("folder", type=Path, help="the compiled operators; the graphs are written beside them")
    parser.add_argument("--target", default="cuda -arch=sm_90", help="Relay's target, such as 'llvm -mcpu=skylake'")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the workloads whose names match")
    args = parser.parse_args()
    os.environ.setdefault("TOPHUB_LOCATION", "NONE")  # Otherwise Relay downloads tuning logs.
    ops = tv.relay.load(args.folder)
    target = tvm.target.Target(args.target, host="llvm")
    graphs = args.folder / f"graphs-{target.kind.name}"
    chosen = [workload for workload in WORKLOADS if re.search(args.k, workload.name)]
    if args.step == "build":
        graphs.mkdir(exist_ok=True)
        for workload in chosen:
            build(workload, ops, target, graphs)
            print("built", workload.name, flush=True)
        return
    print("| Workload | Relay, us | Ours, us | Speed-up | Results |\n| --- | ---: | ---: | ---: | --- |")
    for workload in chosen:
        for row in rows(workload, tvm.device(target.kind.name), graphs):
            print(row, flush=True)


if __name__ == "__main__":
    main()
