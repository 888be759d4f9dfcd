"""An ONNX node's attributes, which notice when a converter ignores one."""

from typing import Any

import onnx

_WITHOUT_EFFECT = {"kernel_shape", "momentum", "seed", "sorted", "stash_type"}
"""They repeat a shape, matter only in training, permit a sorted result, or ask for float32 sums as we always do."""


class Attributes(dict[str, Any]):
    """TVM's converters silently ignore the attributes that they do not implement."""

    def __init__(self, node: onnx.NodeProto) -> None:
        super().__init__({attribute.name: _value(attribute) for attribute in node.attribute})
        self.described = f"the {node.op_type} node {node.name or node.output[0]!r}"
        self._unread = set(self) - _WITHOUT_EFFECT
        self["tvm_custom"] = {"name": node.name, "num_outputs": len(node.output)}

    def __getitem__(self, name: str) -> Any:
        self._unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def check_all_were_read(self, schema: onnx.defs.OpSchema | None) -> None:
        """An attribute may go unread if it has its default value."""
        for name in sorted(self._unread & set(self)):
            declared = schema and schema.attributes.get(name)
            if not (declared and declared.default_value.type and _value(declared.default_value) == self[name]):
                raise ValueError(f"its attribute {name} is not supported")


def _value(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return tuple(value) if isinstance(value, list) else value
