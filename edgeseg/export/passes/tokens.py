"""Flattens the spatial axes of every channels-last operation into one token axis.

Before: LayerNorm, linear layers and residual additions work on (1, height, width, channels).
After: they work on (1, tokens, channels). OpenVINO treats any four-axis tensor as a feature map,
and copies memory at each Transpose that produces one. It copies none for a Transpose to tokens.
"""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edgeseg.export.passes.layout import ELEMENTWISE_OPERATORS


def flatten_to_tokens(model: ir.Model) -> None:
    """Reshape the channels-last chains of `model` to (batch, tokens, channels), in place."""
    token_values: dict[ir.Value, ir.Value] = {}
    for node in list(model.graph):
        activations = [
            value for value in node.inputs if value is not None and not value.is_initializer()
        ]
        starts_chain = node.op_type in ("LayerNormalization", "MatMul") and len(activations) == 1
        continues_chain = node.op_type in ELEMENTWISE_OPERATORS and any(
            value in token_values for value in activations
        )
        output = node.outputs[0]
        if not (starts_chain or continues_chain) or len(_get_shape(output)) != 4:
            continue
        for index, value in enumerate(node.inputs):
            if value in activations and value is not None:
                if value not in token_values:
                    nodes = _make_reshape_nodes(value, _get_token_shape(value))
                    node.prepend(nodes)
                    token_values[value] = nodes[-1].outputs[0]
                node.replace_input_with(index, token_values[value])
        uses, nodes = output.uses(), _make_reshape_nodes(output, _get_shape(output))
        node.append(nodes)
        output.shape, restored = ir.Shape(_get_token_shape(output)), nodes[-1].outputs[0]
        for consumer, index in uses:
            consumer.replace_input_with(index, restored)
        token_values[restored] = output
    common.RemoveUnusedNodesPass()(model)


def _get_shape(value: ir.Value) -> tuple[int, ...]:
    assert value.shape is not None
    return value.shape.numpy()


def _get_token_shape(value: ir.Value) -> tuple[int, ...]:
    batch, height, width, channels = _get_shape(value)
    return batch, height * width, channels


def _make_reshape_nodes(value: ir.Value, shape: tuple[int, ...]) -> list[ir.Node]:
    target = ir.node("Constant", [], {"value": ir.tensor(np.array(shape, np.int64))})
    reshape = ir.node("Reshape", [value, *target.outputs])
    reshape.outputs[0].shape, reshape.outputs[0].type = ir.Shape(shape), value.type
    return [target, reshape]
