"""Converts a graph to FP16.

Before: every float is FP32.
After: every float is FP16, except for the output and the nodes that would overflow, which have
casts around them. LayerNormalization stays one node, whose statistics are FP32 by definition;
written out as separate FP16 operations it overflows.
"""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FP32, FP16 = TensorProto.FLOAT, TensorProto.FLOAT16


def convert_to_fp16(graph: onnx.GraphProto, fp32_node_names: Collection[str] = ()) -> None:
    """Convert `graph` in place. The nodes in `fp32_node_names` stay in FP32."""
    fp32_inputs = {
        name for node in graph.node if node.name in fp32_node_names for name in node.input
    }
    value_types: dict[str, int] = {}  # the element type of each float value
    for tensor in graph.initializer:
        if tensor.data_type == FP32 and tensor.name not in fp32_inputs:
            values = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
        if tensor.data_type in (FP32, FP16):
            value_types[tensor.name] = tensor.data_type

    nodes: list[onnx.NodeProto] = []
    for node in graph.node:
        node_type = FP32 if node.name in fp32_node_names else FP16
        for index, name in enumerate(node.input):
            if value_types.get(name, node_type) != node_type:
                node.input[index] = cast = f"{name}.cast"
                if cast not in value_types:
                    nodes.append(helper.make_node("Cast", [name], [cast], cast, to=node_type))
                    value_types[cast] = node_type
        has_float_outputs = node.op_type not in ("ArgMax", "Cast", "QuantizeLinear")
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == FP32:
                attribute.i, has_float_outputs = node_type, True
        if has_float_outputs:
            value_types |= dict.fromkeys(node.output, node_type)
        nodes.append(node)

    output = graph.output[0].name
    if value_types.get(output) == FP16:
        next(node for node in nodes if node.output[0] == output).output[0] = f"{output}.fp16"
        nodes.append(helper.make_node("Cast", [f"{output}.fp16"], [output], output, to=FP32))
    converted = onnx.GraphProto(node=nodes)
    graph.ClearField("node")
    graph.ClearField("value_info")
    graph.MergeFrom(converted)
