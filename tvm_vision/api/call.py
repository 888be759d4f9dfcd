"""Running an operator where its arrays live."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from tvm_vision.compiler.cache import load_or_build
from tvm_vision.compiler.targets import parse_target
from tvm_vision.compiler.variant import Variant
from tvm_vision.runtime import Operator
from tvm_vision.runtime.places import Array, Place
from tvm_vision.tuning.choice import tuned
from tvm_vision.tuning.records import size_class


def call(place: Place, operator: str, *arguments: Any, **options: Any) -> list[Array]:
    """`arguments` are those of the operator's definition, in order, and `options` are its structural options."""
    return operator_for(place.target, operator, arguments, options).run(place, arguments)


def operator_for(target: Any, operator: str, arguments: Sequence[Any], options: dict[str, Any]) -> Operator:
    if callable(target):  # A graph's place brings a stand-in for the compiled module.
        return target(Variant(operator, options))
    return _for_size(target, operator, size_of(arguments), **options)


def size_of(arguments: Sequence[Any]) -> str:
    return size_class(sum([math.prod(argument.shape) for argument in arguments if hasattr(argument, "shape")]))


@functools.cache
def _for_size(target: str, operator: str, size: str, **options: Any) -> Operator:
    return compiled(target, tuned(Variant(operator, options), str(parse_target(target)), size))


@functools.cache
def compiled(target: str, variant: Variant) -> Operator:
    """Size classes with the same settings share a module."""
    return load_or_build(variant, parse_target(target))
