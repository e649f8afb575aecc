"""The steps from a traced graph to the one in a model file."""

from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from edgeseg.calibration.quantizers import QuantizationParameters
from edgeseg.errors import EdgesegError
from edgeseg.export.checks.lint import lint
from edgeseg.export.passes.fp16 import convert_to_fp16
from edgeseg.export.passes.qdq import insert_qdq_nodes


def lower(
    model: ir.Model,
    precision: str,
    rounding: Mapping[str, QuantizationParameters],
    kept: Collection[str] = (),
) -> onnx.ModelProto:
    """The traced `model` in `precision`, checked against TensorRT's rules. Changes `model`.

    The nodes named in `kept` stay in FP32.
    """
    if precision == "int8":
        insert_qdq_nodes(model, rounding)
    # The exporter's notes hold stack traces, with paths of the user's machine.
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        value.metadata_props.clear()
    for node in model.graph:
        for value in node.outputs:
            value.metadata_props.clear()
    proto = ir.to_proto(model)
    if precision != "fp32":
        convert_to_fp16(proto.graph, kept)
    if problems := lint(proto):
        raise EdgesegError(f"The exported graph would not be safe in TensorRT: {problems[0]}.")
    return proto
