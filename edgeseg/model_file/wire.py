"""A protobuf wire-format reader for ONNX files, since `onnx` can take a second to import."""

from collections import defaultdict
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet

Fields = defaultdict[int, list[Any]]  # by field number: integers, or strings and messages as bytes

# Field numbers in onnx.proto.
GRAPH, OPSETS, PROPERTIES = 7, 8, 14  # of a model
KEY, VALUE = 1, 2  # of a property
NODES, WEIGHTS, INPUTS, OUTPUTS = 1, 5, 11, 12  # of a graph
NODE_INPUTS, NODE_OUTPUTS, NODE_NAME, OPERATOR_TYPE, ATTRIBUTES = 1, 2, 3, 4, 5  # of a node
NAME = 1  # of an input, an output or an attribute
TENSOR_NAME, ATTRIBUTE_TYPE = 8, 20
VALUE_FIELD_BY_ATTRIBUTE_TYPE = {1: 2, 2: 3, 3: 4, 7: 8}  # FLOAT, INT, STRING, INTS
SHAPE_PATH = (2, 1, 2, 1, 1)  # from an input or an output to its dimensions


def parse_fields(message: bytes) -> Fields:
    """Parse the top-level fields of `message`. Raises DecodeError or TypeError if it is invalid."""
    fields: Fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def parse_text(fields: Fields, number: int) -> str:
    """Return the string field with `number` in `fields`, or "" if it is absent."""
    return b"".join(fields[number]).decode()


def parse_shape(values: list[Any]) -> tuple[int, ...]:
    """Return the dimensions in `values`, which is the INPUTS or OUTPUTS field of a graph."""
    for number in SHAPE_PATH:
        values = [child for message in values for child in parse_fields(message)[number]]
    return tuple(values)
