"""Calls of our operators as nodes of the ONNX domain `tvm_vision`."""

import onnx
import pytest

from tvm_vision.compiler.lower import defaults
from tvm_vision.compiler.variant import Variant
from tvm_vision.onnx import domain

NMS = domain.Call(Variant("nms", {"box_dtype": "float64"}), ["boxes", "scores", 0.3, "least", 7])


def test_a_node_gives_its_call_back():
    node = onnx.NodeProto.FromString(domain.make_node(NMS, ["kept", "count"]).SerializeToString())
    assert list(node.input) == ["boxes", "scores", "least"]
    assert domain.read_node(node) == (Variant("nms", defaults("nms") | NMS.variant.options), NMS.arguments)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("options", '{"diou": true}', "nms has no option 'diou'"),
        ("options", '{"box_format": "polygon"}', "box_format: .* 'polygon'"),
        ("options", "[]", "options: expected .* JSON object"),
        ("input_names", ["boxes", "scores"], "expected the 2 inputs"),
        ("max_output", 0.5, "max_output: expected an integer"),
        ("max_output", None, "no input for the argument 'max_output'"),
        ("eta", 0.5, "nms has no argument 'eta'"),
    ],
)
def test_a_node_of_no_known_call_is_refused(name, value, message):
    inputs, attributes = domain.encode(*NMS)
    node = onnx.helper.make_node("nms", inputs, ["kept", "count"], domain=domain.DOMAIN, **attributes | {name: value})
    with pytest.raises(ValueError, match=message):
        domain.read_node(node)


def test_a_later_version_is_refused():
    model = onnx.ModelProto(opset_import=[onnx.helper.make_opsetid(domain.DOMAIN, domain.VERSION + 1)])
    with pytest.raises(ValueError, match="upgrade tvm-vision"):
        domain.check_version(model)
