"""Conversion of a model file's graph to a higher precision when it is loaded."""

from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from edgeseg.model_file.onnx_file import ModelFile


def convert_to_fp32(model: ModelFile) -> bytes:
    """Return the ONNX bytes of `model` with FP16 converted to FP32, as CPUs lack FP16 kernels."""
    if model.metadata.precision == "fp32":
        return model.content
    proto = model.parse_proto()
    for tensor in proto.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT16:
            values = numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))
    for node in proto.graph.node:
        for attribute in node.attribute:
            if attribute.name == "to" and attribute.i == TensorProto.FLOAT16:
                attribute.i = TensorProto.FLOAT
    return bytes(proto.SerializeToString())


def remove_qdq_nodes(model: ModelFile) -> ModelFile:
    """Return an INT8 `model` in FP16, with dequantized weights and unquantized activations."""
    proto = model.parse_proto()
    graph, source_names = proto.graph, dict[str, str]()
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    remaining_nodes = []
    for node in graph.node:
        node.input[:] = [source_names.get(name, name) for name in node.input]
        if node.op_type not in ("QuantizeLinear", "DequantizeLinear"):
            remaining_nodes.append(node)
        elif node.input[0] not in tensors:
            source_names[node.output[0]] = node.input[0]
        else:
            integers, scales = (numpy_helper.to_array(tensors[name]) for name in node.input[:2])
            trailing_axis_count = integers.ndim - 1 - helper.get_node_attr_value(node, "axis")
            weight = integers * scales.reshape(-1, *[1] * trailing_axis_count)
            tensors[node.output[0]] = numpy_helper.from_array(weight, node.output[0])
    used_names = dict.fromkeys(
        name for node in remaining_nodes for name in node.input if name in tensors
    )
    constants = [tensors[name] for name in used_names]
    fp16_graph = helper.make_graph(
        remaining_nodes, graph.name, graph.input, graph.output, constants
    )
    graph.CopyFrom(fp16_graph)
    return ModelFile.from_proto(model.path, proto, replace(model.metadata, precision="fp16"))
