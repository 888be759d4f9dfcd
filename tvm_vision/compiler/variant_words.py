"""The variants that `tvm-vision compile` is asked for: words of its command line, or recorded calls."""

import inspect
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from tvm_vision.ops import DEFINITIONS
from tvm_vision.options import CHOICES, ORDERED

from .lower import defaults, option_parameters
from .recording import RecordedCall
from .settings import config_key, tuned
from .targets import Target
from .variant import Variant


def parse_variants(words: Sequence[str]) -> dict[str, Variant]:
    """Variants by name, from "all" and from words such as `nms` or `tiny=yolo_detect:anchor_counts=[3,3]`."""
    variants: dict[str, Variant] = {}
    for word in words:
        if word == "all":
            variants = {operator: Variant(operator) for operator in DEFINITIONS} | variants
            continue
        if not (match := re.fullmatch(r"(?:(\w+)=)?(\w+)(?::(\w+=.+))?", word, re.ASCII)):
            raise ValueError(f"expected [NAME=]OPERATOR[:OPTION=VALUE,...], got {word!r}")
        name, operator = match[1] or match[2], match[2]
        pairs = (pair.partition("=") for pair in re.split(r",(?=\w+=)", match[3] or ""))
        variant = checked_variant(operator, {key: _value(text) for key, _, text in pairs if key})
        if variants.get(name, Variant(operator)) not in (Variant(operator), variant):
            raise ValueError(f"two variants are called {name}: name one of them, as in other={word}")
        variants[name] = variant
    return variants


def recorded_variants(
    calls: Iterable[RecordedCall], targets: Sequence[Target]
) -> tuple[dict[str, Variant], dict[str, list[int]]]:
    """Variants and their sizes, by name. A variant gets several names if its sizes have different tuned settings."""
    groups: dict[Variant, dict[tuple[str, ...], list[int]]] = {}
    for call in calls:
        variant = _without_defaults(checked_variant(call.variant.operator, call.variant.options))
        settings = tuple(config_key(tuned(variant, str(target), call.elements).settings) for target in targets)
        groups.setdefault(variant, {}).setdefault(settings, []).append(call.elements)
    variants, sizes = {}, {}
    for variant, by_settings in groups.items():
        for number, own in enumerate(by_settings.values(), 1):
            name = variant.unique_name() + (f"_{number}" if number > 1 else "")
            variants[name] = variant
            sizes[name] = own
    return variants, sizes


def _without_defaults(variant: Variant) -> Variant:
    known = defaults(variant.operator)
    return Variant(variant.operator, {key: value for key, value in variant.options.items() if value != known[key]})


def checked_variant(operator: str, options: dict[str, Any]) -> Variant:
    """For options that were read from text or JSON."""
    known = option_parameters(operator)
    options = {key: _with_tuples(value) for key, value in options.items()}
    for key, value in options.items():
        if key not in known:
            raise ValueError(f"{operator} has no option {key!r}: expected one of {', '.join(known)}")
        _check_value(known[key], value)
    return Variant(operator, options)


def _check_value(option: inspect.Parameter, value: Any) -> None:
    key = option.name
    default = option.default
    if value is None and "None" in str(option.annotation):
        return
    allowed = CHOICES.get(key, ORDERED if key.endswith("dtype") else None)
    if allowed is not None and value not in (*allowed, default):
        raise ValueError(f"{key}: expected one of {', '.join(map(str, allowed))}, got {value!r}")
    kinds = (float, int) if type(default) is float else (type(default),)
    if allowed is None and default is not None and type(value) not in kinds:
        raise ValueError(f"{key}: expected a value like {json.dumps(default)}, got {value!r}")


def _value(text: str) -> Any:
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
