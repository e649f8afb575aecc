"""Graph transformations for OpenVINO's CPU plugin, which speed it up or avoid its bugs."""

from typing import Any

from edgeseg.model_file.onnx_file import ModelFile

# Part of the key of cached compiled models. Increase it whenever `compile_model` would give another
# result for the same file, including through a change to `convert_to_fp32`.
GRAPH_VERSION = 1


def compile_model(openvino: Any, core: Any, model: ModelFile, settings: dict[str, str]) -> Any:
    """Transform the graph of `model`, and return OpenVINO's CompiledModel for the CPU.

    Args:
        openvino: The `openvino` module.
        core: An `openvino.Core`.
        model: The model file.
        settings: Properties of the CPU plugin.
    """
    from edgeseg.model_file.precision_conversion import convert_to_fp32

    graph = core.read_model(convert_to_fp32(model))
    for transform in (
        _quantize_before_transpose,
        _pool_before_transpose,
        _convert_int8_matmuls_to_convolutions,
    ):
        transform(graph, openvino.opset13)
    if _has_equal_query_and_head_counts(graph):
        settings = settings | {"SNIPPETS_MODE": "DISABLE"}
    return core.compile_model(graph, "CPU", settings)


def _convert_int8_matmuls_to_convolutions(graph: Any, ops: Any) -> None:
    """Replace INT8 MatMuls with 1x1 convolutions, which are twice as fast with AVX2."""
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "MatMul":
            continue
        tokens, weight = node.input_values()
        if weight.get_node().get_type_name() != "Multiply" or len(weight.shape) != 2:
            continue  # Only a dequantized weight comes from a Multiply.
        width, out_width = weight.shape
        # Replace the Q/DQ pair with one FakeQuantize. In a graph that has a Concat, OpenVINO loses
        # the scale of a pair if a Reshape separates the pair from its convolution.
        source, low, high = find_quantizer(tokens).input_values()[:3]
        tokens = ops.fake_quantize(source, low, high, low, high, 256)
        # Queries laid out as a row need no later Transpose, nor do keys and values as a column.
        grid = [-1, 1] if out_width == 2 * width else [1, -1]
        conv_input = ops.transpose(ops.reshape(tokens, [1, *grid, width], False), [0, 3, 1, 2])
        kernel = ops.reshape(ops.transpose(weight, [1, 0]), [out_width, width, 1, 1], False)
        feature_map = ops.convolution(conv_input, kernel, [1, 1], [0, 0], [0, 0], [1, 1])
        # A bias that is added after the Transpose would need a separate pass over memory.
        if bias_add := _find_bias_add(node):
            bias = ops.reshape(bias_add.input_value(1), [1, out_width, 1, 1], False)
            node, feature_map = bias_add, ops.add(feature_map, bias)
        matmul = ops.reshape(
            ops.transpose(feature_map, [0, 2, 3, 1]), list(node.output(0).shape), False
        )
        node.output(0).replace(matmul.output(0))


def _quantize_before_transpose(graph: Any, ops: Any) -> None:
    """Quantize a stage's tokens before they are transposed to a feature map.

    The tokens have several consumers. Quantizing the feature map copies them twice for each.
    """
    for node in graph.get_ordered_ops():
        if node.get_type_name() != "Convolution" or not (
            quantizer := find_quantizer(node.input_value(0))
        ):
            continue
        feature_map, low, high = quantizer.input_values()[:3]
        if (tokens := _find_source_tokens(feature_map)) is not None:
            quantized = ops.fake_quantize(tokens, low, high, low, high, 256)
            node.input(0).replace_source_output(
                _reshape_to_feature_map(quantized, feature_map.shape, ops)
            )


def _pool_before_transpose(graph: Any, ops: Any) -> None:
    """Pool tokens with ReduceMean, since AvgPool would transpose them all to channels-first."""
    for node in graph.get_ordered_ops():
        if (
            node.get_type_name() != "AvgPool"
            or (tokens := _find_source_tokens(node.input_value(0))) is None
        ):
            continue
        batch, channels, rows, _ = node.output(0).shape
        kernel_size = node.input_value(0).shape[2] // rows
        row_means = ops.reduce_mean(
            ops.reshape(tokens, [batch * rows, kernel_size, -1], False), [1]
        )
        pooled = ops.reduce_mean(ops.reshape(row_means, [-1, kernel_size, channels], False), [1])
        node.output(0).replace(_reshape_to_feature_map(pooled, node.output(0).shape, ops))


def _find_source_tokens(feature_map: Any) -> Any:
    """Return the tokens that a Reshape and a Transpose turn into `feature_map`, or None."""
    for operation in ("Transpose", "Reshape"):
        if feature_map.get_node().get_type_name() != operation:
            return None
        feature_map = feature_map.get_node().input_value(0)
    return feature_map


def _reshape_to_feature_map(tokens: Any, shape: Any, ops: Any) -> Any:
    batch, channels, height, width = shape
    grid = ops.reshape(tokens, [batch, height, width, channels], False)
    return ops.transpose(grid, [0, 3, 1, 2]).output(0)


def find_quantizer(value: Any) -> Any:
    """Return the FakeQuantize node of the Q/DQ pair whose output is `value`, or None."""
    node = value.get_node()
    while node.get_type_name() in ("Multiply", "Subtract", "Convert"):
        node = node.input_value(0).get_node()
    return node if node.get_type_name() == "FakeQuantize" else None


def _find_bias_add(matmul: Any) -> Any:
    consumer, *other_consumers = (
        target.get_node() for target in matmul.output(0).get_target_inputs()
    )
    is_only_add = not other_consumers and consumer.get_type_name() == "Add"
    return consumer if is_only_add and len(consumer.input_value(1).shape) == 1 else None


def _has_equal_query_and_head_counts(graph: Any) -> bool:
    """Detect the shape for which OpenVINO 2026.5's fused BF16 attention gives a wrong result."""
    shapes = (node.output(0).shape for node in graph.get_ops() if node.get_type_name() == "Softmax")
    return any(shape[1] == shape[2] > 1 for shape in shapes)
