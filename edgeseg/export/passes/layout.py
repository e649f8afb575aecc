"""Keeps chains of convolutions in channels-first layout.

Before: each Conv, Resize and pool sits between two Transposes, as the channels-last model traced.
After: element-wise operations between them work channels first too, and those Transposes are gone.
"""

import onnx_ir as ir
from onnx_ir.passes import common

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
ELEMENTWISE_OPERATORS = ("Add", "Gelu", "Mul", "Relu")


def cancel_transposes(model: ir.Model) -> None:
    """Remove the pairs of layout changes between the convolutions of `model`, in place."""
    for node in list(model.graph):
        sources = [
            source
            for value in node.inputs
            if (source := _get_channels_first_source(value)) is not None
        ]
        if not sources or len(sources) != len(node.inputs):
            continue
        output = node.outputs[0]
        if _get_permutation(node) == TO_CHANNELS_FIRST and not output.is_graph_output():
            output.replace_all_uses_with(sources[0])
        elif node.op_type in ELEMENTWISE_OPERATORS or _is_channel_concat(node):
            attributes = {"axis": 1} if node.op_type == "Concat" else node.attributes
            channels_first = ir.node(node.op_type, sources, attributes)
            transpose = ir.node("Transpose", channels_first.outputs, {"perm": TO_CHANNELS_LAST})
            ir.convenience.replace_nodes_and_values(
                model.graph,
                node,
                [node],
                [channels_first, transpose],
                node.outputs,
                transpose.outputs,
            )
    common.RemoveUnusedNodesPass()(model)


def _is_channel_concat(node: ir.Node) -> bool:
    return node.op_type == "Concat" and node.attributes.get_int("axis") in (-1, 3)


def _get_permutation(node: ir.Node | None) -> tuple[int, ...]:
    if node is None or node.op_type != "Transpose":
        return ()
    return tuple(node.attributes["perm"].as_ints())


def _get_channels_first_source(value: ir.Value | None) -> ir.Value | None:
    producer = value.producer() if value is not None else None
    return (
        producer.inputs[0]
        if producer is not None and _get_permutation(producer) == TO_CHANNELS_LAST
        else None
    )
