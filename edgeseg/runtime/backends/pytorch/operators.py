"""PyTorch implementations of the ONNX operators that edgeseg's exports use.

A function takes a node's inputs by position and its attributes by name. Integer constants arrive as
lists. Quantization is symmetric, so zero points are zero.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor
from torch.nn import functional

from edgeseg.errors import EdgesegError

OPSET_VERSION = 20  # gives the defaults of attributes
DTYPES = {
    TensorProto.FLOAT: torch.float32,
    TensorProto.FLOAT16: torch.float16,
    TensorProto.UINT8: torch.uint8,
}
IntList = list[int]


class Operator(NamedTuple):
    """An implementation, and the attributes that it supports. Any other attribute is an error.

    Attributes:
        function: Computes the node's outputs.
        arguments: The attributes that are passed to `function`.
        fixed: The attributes for which `function` implements only one value, with that value.
        irrelevant: The attributes that cannot affect the result, given the others.
    """

    function: Callable[..., Any]
    arguments: tuple[str, ...] = ()
    fixed: Mapping[str, object] = {}
    irrelevant: tuple[str, ...] = ()


def bind_operator(node: onnx.NodeProto) -> Callable[..., Any]:
    """Return the function that computes the outputs of `node` from its inputs.

    Raises:
        EdgesegError: The operator, an attribute or an attribute's value is not implemented.
    """
    if (operator := OPERATORS.get(node.op_type)) is None:
        raise _make_unsupported_error(node, "is not implemented")
    schema = onnx.defs.get_schema(node.op_type, OPSET_VERSION)
    defaults = [entry.default_value for entry in schema.attributes.values()]
    attributes = {
        attribute.name: helper.get_attribute_value(attribute)
        for attribute in (*defaults, *node.attribute)
        if attribute.name  # An attribute without a default has an empty one in the schema.
    }
    for name, value in attributes.items():
        if not _is_supported(operator, name, value):
            text = value.decode(errors="replace") if isinstance(value, bytes) else value
            raise _make_unsupported_error(node, f"is not implemented with {name}={text!r}")
    arguments = {name: attributes[name] for name in operator.arguments if name in attributes}
    return partial(operator.function, **arguments)


def _is_supported(operator: Operator, name: str, value: Any) -> bool:
    if name in operator.fixed:
        return value == operator.fixed[name]
    if name not in operator.arguments:
        return name in operator.irrelevant
    if name == "pads":  # PyTorch pads both ends of an axis equally.
        return value[:2] == value[2:]
    return name != "to" or value in DTYPES


def _make_unsupported_error(node: onnx.NodeProto, problem: str) -> EdgesegError:
    return EdgesegError(
        f"Cannot run the node {node.name!r} in PyTorch: {node.op_type} {problem}.",
        "Use a model file that this version of edgeseg exported.",
    )


def _conv(
    feature_map: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    strides: IntList | int = 1,
    pads: IntList | None = None,
) -> Tensor:
    return functional.conv2d(feature_map, weight, bias, strides, pads[:2] if pads else 0, 1, group)


def _average_pool(
    feature_map: Tensor,
    kernel_shape: IntList,
    count_include_pad: int,
    strides: IntList | int = 1,
    pads: IntList | None = None,
) -> Tensor:
    padding = pads[:2] if pads else 0
    return functional.avg_pool2d(
        feature_map, kernel_shape, strides, padding, count_include_pad=bool(count_include_pad)
    )


def _max_pool(
    feature_map: Tensor,
    kernel_shape: IntList,
    strides: IntList | int = 1,
    pads: IntList | None = None,
) -> Tensor:
    return functional.max_pool2d(feature_map, kernel_shape, strides, pads[:2] if pads else 0)


def _layer_norm(values: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    return functional.layer_norm(values, scale.shape, scale, bias, epsilon)


def _reshape(values: Tensor, shape: IntList, allowzero: int) -> Tensor:
    if not allowzero:  # A zero copies the input's length.
        shape = [length or values.shape[axis] for axis, length in enumerate(shape)]
    return values.reshape(shape)


def _resize(feature_map: Tensor, _roi: None, _scales: None, sizes: IntList) -> Tensor:
    return functional.interpolate(feature_map, sizes[2:], mode="bilinear")


def _slice(
    values: Tensor, starts: IntList, ends: IntList, axes: IntList, steps: IntList | None = None
) -> Tensor:
    index = [slice(None)] * values.ndim
    for axis, *bounds in zip(axes, starts, ends, steps or [1] * len(axes), strict=True):
        index[axis] = slice(*bounds)
    return values[tuple(index)]


def _split(values: Tensor, sizes: IntList | None = None, *, axis: int, num_outputs: int = 0) -> Any:
    return values.split(sizes, axis) if sizes else values.chunk(num_outputs, axis)


def _transpose(values: Tensor, perm: IntList | None = None) -> Tensor:
    return values.permute(perm or list(reversed(range(values.ndim))))


def _broadcast_along_axis(scale: Tensor, values: Tensor, axis: int) -> Tensor:
    return scale.reshape(-1, *[1] * (values.ndim - axis % values.ndim - 1)) if scale.ndim else scale


def _quantize(values: Tensor, scale: Tensor, _zero_point: Tensor, axis: int) -> Tensor:
    scale = _broadcast_along_axis(scale, values, axis)
    return (values.float() / scale.float()).round().clamp(-128, 127).to(torch.int8)


def _dequantize(values: Tensor, scale: Tensor, _zero_point: Tensor, axis: int) -> Tensor:
    return values.to(scale.dtype) * _broadcast_along_axis(scale, values, axis)


_FIXED_WINDOW = {"auto_pad": b"NOTSET", "dilations": [1, 1]}
_FIXED_RESIZE = {
    "antialias": 0,
    "coordinate_transformation_mode": b"half_pixel",
    "exclude_outside": 0,
    "keep_aspect_ratio_policy": b"stretch",
    "mode": b"linear",
}
OPERATORS = {
    "Add": Operator(torch.add),
    "ArgMax": Operator(
        lambda values, axis, keepdims: values.argmax(axis, bool(keepdims)),
        ("axis", "keepdims"),
        {"select_last_index": 0},
    ),
    "AveragePool": Operator(
        _average_pool,
        ("kernel_shape", "strides", "pads", "count_include_pad"),
        {**_FIXED_WINDOW, "ceil_mode": 0},
    ),
    # `saturate` applies only to 8-bit floats.
    "Cast": Operator(lambda values, to: values.to(DTYPES[to]), ("to",), irrelevant=("saturate",)),
    "Concat": Operator(lambda *parts, axis: torch.cat(parts, axis), ("axis",)),
    "Conv": Operator(
        _conv, ("group", "strides", "pads"), _FIXED_WINDOW, irrelevant=("kernel_shape",)
    ),
    "DequantizeLinear": Operator(_dequantize, ("axis",)),
    "Gelu": Operator(functional.gelu, fixed={"approximate": b"none"}),
    "Identity": Operator(lambda values: values),
    "LayerNormalization": Operator(_layer_norm, ("epsilon",), {"axis": -1, "stash_type": 1}),
    "MatMul": Operator(torch.matmul),
    "MaxPool": Operator(
        _max_pool,
        ("kernel_shape", "strides", "pads"),
        {**_FIXED_WINDOW, "ceil_mode": 0, "storage_order": 0},
    ),
    "Mul": Operator(torch.mul),
    "QuantizeLinear": Operator(_quantize, ("axis",), irrelevant=("saturate",)),
    "Relu": Operator(torch.relu),
    "Reshape": Operator(_reshape, ("allowzero",)),
    "Resize": Operator(
        _resize,
        fixed=_FIXED_RESIZE,
        irrelevant=("cubic_coeff_a", "extrapolation_value", "nearest_mode"),
    ),
    "Slice": Operator(_slice),
    # `compute_attention` also assumes the last axis.
    "Softmax": Operator(lambda values: values.softmax(-1), fixed={"axis": -1}),
    "Split": Operator(_split, ("axis", "num_outputs")),
    "Sub": Operator(torch.sub),
    "Transpose": Operator(_transpose, ("perm",)),
}


def compute_attention(query: Tensor, transposed_key: Tensor, value: Tensor) -> Tensor:
    """Compute MatMul, Softmax and MatMul with a fused kernel, without scaling.

    Args:
        query: (batch, heads, queries, width).
        transposed_key: (batch, heads, width, keys).
        value: (batch, heads, keys, width).
    """
    parts = (query, transposed_key.mT, value)
    # The fused kernels need a contiguous last axis.
    query, key, value = (part if part.stride(-1) == 1 else part.contiguous() for part in parts)
    return functional.scaled_dot_product_attention(query, key, value, scale=1)


def compute_linear(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Compute `values @ weight + bias` with a fused kernel. `weight` is (inputs, outputs)."""
    return functional.linear(values, weight.mT, bias)
