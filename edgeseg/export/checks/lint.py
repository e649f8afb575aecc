"""Checks for what TensorRT 10.3 rejects or runs badly, and newer builders let through."""

from collections.abc import Iterator

import numpy as np
import onnx
import onnx_ir as ir

from edgeseg.export.passes.qdq import output_channel_axis

OPSETS = (19, 20)  # Q/DQ takes FP16 from 19, and TensorRT 10.0 reads up to 20
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
FORBIDDEN = {
    **dict.fromkeys(("Shape", "Size", "Range", "ConstantOfShape"), "is shape arithmetic"),
    **dict.fromkeys(("If", "Loop", "Scan"), "is control flow"),
    **dict.fromkeys(("Sqrt", "Pow"), "may be part of a split LayerNorm, which overflows in FP16"),
    "BatchNormalization": "is not folded",
}


def lint(proto: onnx.ModelProto) -> list[str]:
    """The graph's problems, a line each."""
    try:
        onnx.checker.check_model(proto)
        inferred = onnx.shape_inference.infer_shapes(proto, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return [f"the graph is not valid ONNX: {error}"]
    model = ir.from_proto(inferred)
    problems = [
        f"opset {version} of the domain '{domain}' is not one of the standard {OPSETS}"
        for domain, version in model.opset_imports.items()
        if domain or version not in OPSETS
    ]
    for node in model.graph:
        problems += (f"{node.op_type} {node.name} {fault}" for fault in _faults(node))
    return problems


def _faults(node: ir.Node) -> Iterator[str]:
    if node.op_type in FORBIDDEN:
        yield FORBIDDEN[node.op_type]
    if any(value.shape is None or not value.shape.is_static() for value in node.outputs):
        yield "has a shape that is not static"
    if node.op_type == "Resize" and node.attributes.get_int("antialias"):
        yield "is antialiased"
    if node.op_type == "Softmax" and not _is_fusable_attention(node):
        yield "is not directly between two MatMuls, as TensorRT needs to fuse attention"
    if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
        yield from _quantisation_faults(node)
        return
    values = [value for value in (*node.inputs, *node.outputs) if value is not None]
    for value in values:
        is_cast_with_float = node.op_type == "Cast" and any(v.dtype in FLOATS for v in values)
        is_boundary = value.is_graph_input() or value.is_graph_output()
        if value.dtype == ir.DataType.UINT8 and not (is_cast_with_float and is_boundary):
            yield "uses uint8 other than to cast an input or an output to or from a float"


def _is_fusable_attention(softmax: ir.Node) -> bool:
    neighbours = [*softmax.predecessors(), *softmax.successors()]
    if [node.op_type for node in neighbours] != ["MatMul", "MatMul"]:
        return False
    shape = neighbours[1].outputs[0].shape
    return shape is not None and len(shape) == 4


def _quantisation_faults(node: ir.Node) -> Iterator[str]:
    source, scale, zero = (*node.inputs, None)[:3]
    if source is None or scale is None or scale.const_value is None:
        yield "has a scale that is not constant"
        return
    scales = scale.const_value.numpy()
    if not (np.isfinite(scales) & (scales > 0)).all():
        yield "has a scale that is not positive and finite"
    zeros = zero.const_value if zero is not None else None
    if zeros is None or zeros.dtype != ir.DataType.INT8 or zeros.numpy().any():
        yield "has a zero point that is not an int8 0"
    if scales.size > 1 and not source.is_initializer():
        yield "is per channel on an activation"
    if node.op_type == "DequantizeLinear":
        for user, index in node.outputs[0].uses():
            if user.op_type not in ("Conv", "MatMul") or index > 1:
                yield f"feeds input {index} of a {user.op_type}, which must stay in floating point"
            elif scales.size > 1 and node.attributes.get_int("axis", 1) != output_channel_axis(
                user
            ):
                yield "is per channel along an axis other than the output channels"
