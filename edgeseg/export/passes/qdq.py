"""Write INT8 into a graph as QuantizeLinear and DequantizeLinear pairs.

Before: an FP32 graph whose MatMul and Conv nodes name their layer.
After: the chosen ones read symmetric INT8 inputs (one scale) and INT8 weights (one scale per output
channel). Attention products, residual additions, norms and biases stay in floating point.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from onnx_ir.passes import common

from edgeseg.calibration.quantizers import (
    QuantizationParameters,
    activation_scale,
    weight_integers,
    weight_scales,
)

LAYER = "edgeseg.layer"  # the node property that names the PyTorch layer a product came from


def insert_qdq_nodes(model: ir.Model, rounding: Mapping[str, QuantizationParameters]) -> None:
    graph = model.graph
    inputs: dict[tuple[ir.Value, float], ir.Value] = {}
    weights: dict[ir.Value, tuple[ir.Value, ir.Value, ir.Value]] = {}
    for node in list(graph):
        if (layer := node.metadata_props.get(LAYER, "")) not in rounding:
            continue
        top, correction = rounding[layer]
        source, weight = node.inputs[:2]
        assert source is not None and weight is not None
        if (key := (source, top)) not in inputs:
            scale = activation_scale(top).numpy()
            parameters = _parameters(graph, f"{layer}.input{len(inputs)}", scale)
            quantised = _insert(node, "QuantizeLinear", [source, *parameters])
            inputs[key] = _insert(node, "DequantizeLinear", [quantised, *parameters])
        axis = output_channel_axis(node)
        if weight not in weights:
            weights[weight] = _quantise_weight(graph, weight, f"{layer}.int8", axis)
        node.replace_input_with(0, inputs[key])
        node.replace_input_with(
            1, _insert(node, "DequantizeLinear", list(weights[weight]), axis=axis)
        )
        if correction:
            _shift_bias(graph, node, np.array(correction, np.float32))
    common.RemoveUnusedNodesPass()(model)


def output_channel_axis(node: ir.Node) -> int:
    """In the weight of a Conv or a MatMul."""
    return 0 if node.op_type == "Conv" else 1


def _shift_bias(graph: ir.Graph, node: ir.Node, shift: NDArray[np.float32]) -> None:
    output, name = node.outputs[0], f"{node.name}.bias"
    (holder, *others), index = output.consumers() or [node], 1
    if node.op_type == "Conv":
        node.resize_inputs(3)
        holder, index = node, 2
    elif others or holder.op_type != "Add" or not _is_vector(holder.inputs[1]):
        # Its bias was zero, and so is gone from the graph.
        uses, holder = output.uses(), ir.node("Add", [output, None])
        node.append(holder)
        for user, position in uses:
            user.replace_input_with(position, holder.outputs[0])
    bias = holder.inputs[index]
    if bias is not None and bias.const_value is not None:
        shift = shift + bias.const_value.numpy()
    holder.replace_input_with(index, _constant(graph, name, shift))


def _is_vector(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and len(value.const_value.shape) == 1


def _quantise_weight(
    graph: ir.Graph, weight: ir.Value, name: str, axis: int
) -> tuple[ir.Value, ir.Value, ir.Value]:
    assert weight.const_value is not None
    values = torch.tensor(weight.const_value.numpy())
    scales = weight_scales(values, axis)
    integers = weight_integers(values, scales).to(torch.int8).numpy()
    return _constant(graph, name, integers), *_parameters(graph, name, scales.numpy().ravel())


def _parameters(
    graph: ir.Graph, name: str, scale: NDArray[np.float32]
) -> tuple[ir.Value, ir.Value]:
    zero = np.zeros_like(scale, np.int8)
    return _constant(graph, f"{name}.scale", scale), _constant(graph, f"{name}.zero", zero)


def _constant(graph: ir.Graph, name: str, values: NDArray[np.generic]) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.asarray(values), name=name))
    graph.register_initializer(value)
    return value


def _insert(before: ir.Node, operator: str, inputs: list[ir.Value], **attributes: int) -> ir.Value:
    node = ir.node(operator, inputs, attributes)
    before.prepend(node)
    return node.outputs[0]
