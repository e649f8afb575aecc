"""The attributes that the PyTorch graph interpreter implements, and those that it rejects."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

from edgeseg import EdgesegError
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter
from edgeseg.runtime.backends.pytorch.operators import bind_operator


@pytest.mark.parametrize(
    ("operator", "attributes", "message"),
    [
        ("Tanh", {}, r"Tanh is not implemented\."),
        ("Relu", {"alpha": 0.5}, "alpha=0.5"),
        ("Conv", {"dilations": [2, 2]}, r"dilations=\[2, 2\]"),
        ("Conv", {"pads": [0, 0, 1, 1]}, r"pads=\[0, 0, 1, 1\]"),
        ("Conv", {"auto_pad": "SAME_UPPER"}, "auto_pad='SAME_UPPER'"),
        ("MaxPool", {"kernel_shape": [2, 2], "ceil_mode": 1}, "ceil_mode=1"),
        ("Gelu", {"approximate": "tanh"}, "approximate='tanh'"),
        ("Resize", {}, "mode='nearest'"),  # ONNX's default.
        ("Resize", {"mode": "linear", "antialias": 1}, "antialias=1"),
        ("Softmax", {"axis": 1}, "axis=1"),
        ("Cast", {"to": TensorProto.INT32}, "to=6"),
    ],
)
def test_unimplemented_attribute_raises_when_graph_is_loaded(operator, attributes, message):
    node = helper.make_node(operator, ["x"], ["y"], "layer", **attributes)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1]) for name in "xy")
    with pytest.raises(EdgesegError, match=f"node 'layer'.*{message}"):
        Interpreter(helper.make_graph([node], "graph", [x], [y]))


@pytest.mark.parametrize(
    ("operator", "attributes", "constants"),
    [
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}, []),
        ("AveragePool", {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1], "count_include_pad": 1}, []),
        ("MaxPool", {"kernel_shape": [2, 2]}, []),
        ("ArgMax", {}, []),
        ("Transpose", {}, []),
        ("Reshape", {}, [[0, -1]]),
    ],
)
def test_attribute_defaults_match_onnx_reference(operator, attributes, constants):
    values = np.random.default_rng(0).standard_normal((2, 3, 4, 5), np.float32)
    inputs = dict(zip("xs", [values, *map(np.array, constants)], strict=False))
    node = helper.make_node(operator, list(inputs), ["y"], **attributes)
    (expected,) = ReferenceEvaluator(node).run(None, inputs)
    actual = bind_operator(node)(torch.from_numpy(values), *constants)
    np.testing.assert_allclose(actual.numpy(), expected, atol=1e-6)
