"""Reading an ONNX model, and walking through its graphs."""

import os
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError

Model: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]
Types = Mapping[str, onnx.TypeProto]


class Site(NamedTuple):
    """A node, the graph that holds it, and what is known about the values that it can see."""

    node: onnx.NodeProto
    graph: onnx.GraphProto
    types: Types


def read_model(model: Model) -> onnx.ModelProto:
    """A model that the caller may change. Its external data stays in its files."""
    result = onnx.ModelProto()
    if isinstance(model, onnx.ModelProto):
        result.CopyFrom(model)
        return result
    if not isinstance(model, bytes | str | os.PathLike):
        raise TypeError(f"model: expected a path, bytes or an onnx.ModelProto, got {type(model).__name__}")
    name = "model" if isinstance(model, bytes) else os.fspath(model)
    try:
        if isinstance(model, bytes):
            result.ParseFromString(model)
        else:
            result = onnx.load(model, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(f"{name}: expected an ONNX model, got something else or a damaged one") from None
    if not result.HasField("graph"):
        raise ValueError(f"{name}: expected an ONNX model, got something with no graph")
    return result


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [graph for a in node.attribute for graph in ([a.g] if a.HasField("g") else a.graphs)]


def nested_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """These nodes, and those of their subgraphs at any depth."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from nested_nodes(graph.node)


def function_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return nested_nodes(node for function in model.functions for node in function.node)


def all_graphs(model: onnx.ModelProto) -> list[onnx.GraphProto]:
    nodes = [*nested_nodes(model.graph.node), *function_nodes(model)]
    return [model.graph, *(graph for node in nodes for graph in subgraphs(node))]


def inline_functions(model: onnx.ModelProto) -> None:
    """Those that can be: a function of another opset stays, and so do all in a model with sparse initializers.

    onnx_ir would drop such initializers. The inliner of `onnx` itself is no choice, as it drops default attributes.
    """
    import onnx_ir
    from onnx_ir.passes.common import InlinePass

    if any(graph.sparse_initializer for graph in all_graphs(model)):
        return
    inlined = onnx_ir.from_proto(model)

    def has_same_opsets(function: onnx_ir.Function) -> bool:
        return all(inlined.opset_imports.get(name, own) == own for name, own in function.opset_imports.items())

    InlinePass(has_same_opsets)(inlined)
    model.CopyFrom(onnx_ir.to_proto(inlined))


def sites(graph: onnx.GraphProto, typed: onnx.GraphProto, outer: Types) -> Iterator[Site]:
    """Every node at any depth. `typed` is the same graph, or a copy that shape inference has annotated."""
    own = {t.name: onnx.helper.make_tensor_type_proto(t.data_type, t.dims) for t in typed.initializer}
    own |= {value.name: value.type for value in (*typed.value_info, *typed.output, *typed.input)}
    types = ChainMap(own, outer)  # type: ignore[arg-type]
    for node, twin in zip(graph.node, typed.node, strict=True):
        yield Site(node, graph, types)
        for inner, inner_twin in zip(subgraphs(node), subgraphs(twin), strict=True):
            yield from sites(inner, inner_twin, types)
