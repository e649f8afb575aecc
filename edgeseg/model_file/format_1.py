"""Corruption checks for model files of format 1, whose checksum covers only the weights.

A back end accepts many corrupt graphs, and some of those pass output verification. So the rest of
the file is checked for the invariants of every export in that format.
"""

import base64
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from edgeseg.model_file import wire

if TYPE_CHECKING:
    from edgeseg.model_file.onnx_file import ModelFile

WEIGHTS_CHECKSUM_KEY = "edgeseg.weights_crc32"
OPSETS = [b"\x0a\x00\x10\x14"]  # serialized: version 20 of the standard domain
CHECK_KEYS = {"kept_in_fp32", "frames", "agreement"}
INT8_CHECK_KEYS = {"latency_ms", "int8_share"}
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

OPERATOR_TYPES = set(
    b"Add ArgMax AveragePool Cast Concat Conv DequantizeLinear Gelu Identity LayerNormalization "
    b"MatMul MaxPool Mul QuantizeLinear Relu Reshape Resize Slice Softmax Split Sub "
    b"Transpose".split()
)
ATTRIBUTE_STRINGS = set(
    b"NOTSET floor half_pixel linear none pytorch_half_pixel round_prefer_floor stretch".split()
)
ATTRIBUTE_NAMES = set(
    b"allowzero antialias approximate auto_pad axes axis ceil_mode coordinate_transformation_mode "
    b"count_include_pad cubic_coeff_a dilations epsilon exclude_outside extrapolation_value group "
    b"keep_aspect_ratio_policy keepdims kernel_shape mode nearest_mode num_outputs pads perm "
    b"saturate select_last_index stash_type storage_order strides to".split()
)


def find_damaged_part(
    file: "ModelFile", model: wire.Fields, graph: wire.Fields, properties: dict[str, str]
) -> str | None:
    """Return "weights", "graph" or "metadata" if that part of `file` is damaged, else None.

    Args:
        file: the opened file.
        model: the fields of its ModelProto.
        graph: the fields of its GraphProto.
        properties: its key-value metadata.

    Raises:
        DecodeError, TypeError, ValueError: a part cannot be parsed.
    """
    checksum = 0
    for tensor in graph[wire.WEIGHTS]:
        checksum = zlib.crc32(tensor, checksum)
    if properties.get(WEIGHTS_CHECKSUM_KEY) != f"{checksum:08x}":
        return "weights"
    if model[wire.OPSETS] != OPSETS or not _is_valid_graph(graph):
        return "graph"
    if not (_has_valid_shapes(file, graph) and _has_valid_metadata(file)):
        return "metadata"
    return None


def _merge_fields(messages: Iterable[bytes]) -> wire.Fields:
    """Concatenated messages parse as one with the fields of all, and faster than one by one."""
    return wire.parse_fields(b"".join(messages))


def _is_valid_graph(graph: wire.Fields) -> bool:
    nodes = _merge_fields(graph[wire.NODES])
    defined = {
        *nodes[wire.NODE_OUTPUTS],
        *_merge_fields(graph[wire.INPUTS])[wire.NAME],
        *(wire.parse_fields(tensor)[wire.TENSOR_NAME][0] for tensor in graph[wire.WEIGHTS]),
    }
    used = {*nodes[wire.NODE_INPUTS], *_merge_fields(graph[wire.OUTPUTS])[wire.NAME]} - {b""}
    # Only a Split with given sizes can have an unused output, as with attention=self.
    splits = (node for node in graph[wire.NODES] if b"Split" in node and b"num_outputs" not in node)
    return (
        used <= defined
        and defined - used <= set(_merge_fields(splits)[wire.NODE_OUTPUTS])
        and max(nodes) <= wire.ATTRIBUTES
        and len(nodes[wire.NODE_NAME]) == len(nodes[wire.OPERATOR_TYPE]) == len(graph[wire.NODES])
        and b"".join(nodes[wire.NODE_NAME]).isascii()
        and OPERATOR_TYPES.issuperset(nodes[wire.OPERATOR_TYPE])
        and all(map(_is_valid_attribute, set(nodes[wire.ATTRIBUTES])))
    )


def _is_valid_attribute(message: bytes) -> bool:
    fields = wire.parse_fields(message)
    (name,), (attribute_type,) = fields.pop(wire.NAME, []), fields.pop(wire.ATTRIBUTE_TYPE, [])
    ((number, values),) = fields.items()
    return (
        name in ATTRIBUTE_NAMES
        and number == wire.VALUE_FIELD_BY_ATTRIBUTE_TYPE.get(attribute_type)
        and all(value in ATTRIBUTE_STRINGS for value in values if isinstance(value, bytes))
        and (name != b"pads" or len(set(values)) == 1)
    )


def _has_valid_shapes(file: "ModelFile", graph: wire.Fields) -> bool:
    metadata = file.metadata
    output_shapes: dict[str | None, tuple[Any, ...]] = {
        "logits": (metadata.batch, len(metadata.classes), *file.output_shape[-2:]),
        "mask": file.input_shape[:3],
    }
    expected = file.input_shape, output_shapes.get(metadata.output)
    return (wire.parse_shape(graph[wire.INPUTS]), file.output_shape) == expected


def _has_valid_metadata(file: "ModelFile") -> bool:
    metadata = file.metadata
    check_keys = CHECK_KEYS | (INT8_CHECK_KEYS if metadata.precision == "int8" else set())
    latencies = (metadata.latency_ms or {}).values()
    return (
        metadata.precision is not None
        and len(metadata.colours) == len(metadata.classes)
        and all(level in range(256) for color in metadata.colours for level in color)
        and metadata.check.keys() == check_keys
        and all(latency.keys() == {"int8", "fp16"} for latency in latencies)
        and metadata.probe is not None
        and len(base64.b64decode(metadata.probe["output"], validate=True)) % 4 == 0
        and _is_valid_png(base64.b64decode(metadata.probe["image"], validate=True))
    )


def _is_valid_png(content: bytes) -> bool:
    """Verify each chunk's CRC. libpng would print its own error, and cannot be silenced."""
    offset = len(PNG_SIGNATURE)
    while offset < len(content):
        end = offset + 8 + int.from_bytes(content[offset : offset + 4], "big")
        if content[end : end + 4] != zlib.crc32(content[offset + 4 : end]).to_bytes(4, "big"):
            return False
        offset = end + 4
    return content.startswith(PNG_SIGNATURE)
