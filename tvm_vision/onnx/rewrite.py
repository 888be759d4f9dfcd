"""Rewriting a model, so that its nodes call the custom operators of one library.

onnxruntime needs fixed input types for a custom operator, so each variant becomes an operator of its own. Their domain
is named after the library's contents. A model then cannot run with the wrong library, and libraries never clash.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from tvm_vision.compiler.targets import Target

from .graphs import Site, all_graphs, function_nodes, inline_functions, nested_nodes, sites
from .library import Library
from .replacements import OUR_DOMAIN, STANDARD_DOMAINS, Replacement, is_candidate, is_ours, needs_types, replacement_for

DOMAIN_PREFIX = f"{OUR_DOMAIN}.library_"


def rewrite(model: onnx.ModelProto, targets: Sequence[Target], standard: Collection[str]) -> Library:
    """Changes the model in place, and returns the library that it then needs, which may have no operators.

    Our own nodes are replaced, and those of the `standard` operators.
    """
    found = _find_replacements(model, standard)
    distinct = dict.fromkeys(replacement.passes for _, replacement in found)
    names = {passes: f"{passes[0].operator}_{number}" for number, passes in enumerate(distinct)}
    digest = hashlib.sha256(repr((names, list(targets))).encode()).hexdigest()[:12]
    library = Library(DOMAIN_PREFIX + digest, {name: passes for passes, name in names.items()})
    unused_names = _unused_names(model)
    for site, replacement in found:
        _declare_outputs(site, replacement)
        _replace(site, replacement, library.domain, names[replacement.passes], unused_names)
    model.opset_import.append(helper.make_opsetid(library.domain, 1))
    return library


def _find_replacements(model: onnx.ModelProto, standard: Collection[str]) -> list[tuple[Site, Replacement]]:
    # A node in a function may take its attributes and types from the call, so each call needs a copy of its own.
    if any(is_candidate(node, standard) for node in function_nodes(model)):
        inline_functions(model)
    candidates = [node for node in nested_nodes(model.graph.node) if is_candidate(node, standard)]
    if not candidates:
        return []
    if any(map(is_ours, candidates)):
        from .domain import check_version

        check_version(model)
    typed = shape_inference.infer_shapes(model, data_prop=True) if any(map(needs_types, candidates)) else model
    opset = max((entry.version for entry in model.opset_import if entry.domain in STANDARD_DOMAINS), default=0)
    own_sites = [site for site in sites(model.graph, typed.graph, {}) if is_candidate(site.node, standard)]
    return [(site, replacement) for site in own_sites if (replacement := replacement_for(site, opset))]


def _declare_outputs(site: Site, replacement: Replacement) -> None:
    """onnxruntime infers no shapes for custom operators, and its optimizers need them for the nodes that follow."""
    node, graph, types = site
    declared = {value.name for value in (*graph.value_info, *graph.output)}
    for name, own in itertools.zip_longest(node.output, replacement.result_types):
        if name and name not in declared and (known := own or types.get(name)):
            graph.value_info.append(helper.make_value_info(name, known))


def _replace(site: Site, replacement: Replacement, domain: str, operator: str, unused_names: Iterator[str]) -> None:
    """The node gets the inputs and outputs that `node.h` describes."""

    def constant(value: np.generic) -> str:
        name = next(unused_names)
        tensor = numpy_helper.from_array(np.asarray(value))
        site.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        return name

    inputs = [value if isinstance(value, str) else constant(value) for value in replacement.arguments]
    results = [name or next(unused_names) for name in site.node.output]
    workspaces = [next(unused_names) for _ in replacement.passes]
    site.node.CopyFrom(helper.make_node(operator, inputs, results + workspaces, site.node.name, domain=domain))


def _unused_names(model: onnx.ModelProto) -> Iterator[str]:
    graphs = all_graphs(model)
    taken = {name for graph in graphs for node in graph.node for name in (*node.input, *node.output)}
    taken |= {value.name for graph in graphs for value in (*graph.input, *graph.initializer)}
    yield from (name for number in itertools.count() if (name := f"{OUR_DOMAIN}/{number}") not in taken)
