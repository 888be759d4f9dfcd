"""Building and running Relay graphs. The cases run beside a folder `ops` that `test_relay.py` has compiled."""

import tvm
from tvm import relay

import tvm_vision as tv
from tvm_vision.relay.converters import CONVERTERS

ops = tv.relay.load("ops")


def module_of(body, *arrays, dynamic=()):
    """`dynamic` has an axis for each of the first inputs, whose size the graph then leaves open."""
    shapes = [list(array.shape) for array in arrays]
    for shape, axis in zip(shapes, dynamic, strict=False):
        shape[axis] = relay.Any()
    inputs = [relay.var(f"x{i}", shape=shapes[i], dtype=array.dtype.name) for i, array in enumerate(arrays)]
    result = body(*inputs)
    return tvm.IRModule.from_expr(relay.Function(inputs, relay.Tuple(result) if isinstance(result, tuple) else result))


def runner(module, kind="graph"):
    # This build of TVM gives LLVM invalid debugging records for the floats that this pass names.
    with tvm.transform.PassContext(disabled_pass=["tir.CommonSubexprElimTIR"]):
        function = relay.create_executor(kind, module, tvm.cpu(), "llvm").evaluate()
    return lambda *arrays: to_numpy(function(*arrays))


def to_numpy(value):
    return value.numpy() if isinstance(value, tvm.nd.NDArray) else tuple(map(to_numpy, value))


def run(module, *arrays):
    return runner(module)(*arrays)


def called(module):
    names = set()
    relay.analysis.post_order_visit(module["main"], lambda e: isinstance(e, tvm.ir.Op) and names.add(e.name))
    return names


def replaced(module):
    result = tv.relay.UseVisionOps(ops)(module)
    assert not called(result) & set(CONVERTERS)
    tvm.ir.assert_structural_equal(*(relay.transform.InferType()(m)["main"].ret_type for m in (result, module)))
    return result
