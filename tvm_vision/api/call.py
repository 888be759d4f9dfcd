"""Running an operator where its arrays live."""

import functools
from typing import Any

from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import Operator
from tvm_vision.runtime.places import Array, Place


def call(place: Place, operator: str, *arguments: Any, **options: Any) -> list[Array]:
    """`arguments` are those of the operator's definition, in order, and `options` are its structural options."""
    return compiled(place.target, operator, **options).run(place, arguments)


@functools.cache
def compiled(target: Any, operator: str, **options: Any) -> Operator:
    if callable(target):  # A graph's place brings a stand-in for the compiled module.
        return target(Variant(operator, options))
    return load_or_build(Variant(operator, options), parse_target(target))
