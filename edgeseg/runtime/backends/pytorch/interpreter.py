"""An ONNX graph interpreter, for the PyTorch back end and for export's checks of each tensor."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from edgeseg.imaging.preprocess import Image
from edgeseg.runtime.backends.pytorch.operators import (
    bind_operator,
    compute_attention,
    compute_linear,
)

Observer = Callable[[str, Any], None]


class Step(NamedTuple):
    """One node of the graph, or several fused nodes, with the names of its tensors."""

    operator: str
    function: Callable[..., Any]
    inputs: list[str]
    outputs: list[str]


class Interpreter:
    """Runs an ONNX graph in PyTorch.

    Args:
        graph: A graph that edgeseg exported.
        device: The device that holds the weights.
        optimize: Whether to fuse layers and skip the quantization of activations. Otherwise every
            node runs as written, and FP16 results are rounded as on a GPU.

    Attributes:
        constants: The initializers and folded constants that the graph uses, by name.
    """

    def __init__(
        self, graph: onnx.GraphProto, device: torch.device | str = "cpu", optimize: bool = False
    ) -> None:
        self._input_name, self._output_name = graph.input[0].name, graph.output[0].name
        self._batch_size = graph.input[0].type.tensor_type.shape.dim[0].dim_value
        self.constants: dict[str, Any] = {"": None}
        for tensor in graph.initializer:
            self.constants[tensor.name] = _load_constant(tensor, device)
        self._steps: list[Step] = []
        for node in graph.node:
            step = _create_step(node, optimize)
            if all(name in self.constants for name in step.inputs):
                self._run_step(step, self.constants)
            else:
                self._steps.append(step)
        if optimize:
            self._steps = _fuse_steps(self._steps, self.constants)
        self._last_use = {name: step for step in self._steps for name in step.inputs}
        self.constants = {
            name: value for name, value in self.constants.items() if name in self._last_use
        }

    def __call__(self, images: Tensor, observe: Observer | None = None) -> Tensor:
        """Return the graph's output for a batch.

        Args:
            images: uint8 BGR (batch, height, width, 3), on the interpreter's device.
            observe: Called with the name and the value of each computed tensor.
        """
        values = self.constants | {self._input_name: images}
        for step in self._steps:
            self._run_step(step, values)
            if observe:
                for name in step.outputs:
                    observe(name, values[name])
            for name in step.inputs:
                if self._last_use[name] is step:
                    values.pop(name, None)
        return values[self._output_name]

    def run_image(self, image: Image, observe: Observer | None = None) -> Tensor:
        """Return the output for one image, without the batch axis. The device must be the CPU.

        Args:
            image: uint8 BGR (height, width, 3). It is repeated to fill the graph's batch.
            observe: Called with the name and the value of each computed tensor.
        """
        return self(torch.from_numpy(image).expand(self._batch_size, -1, -1, -1), observe)[0]

    @staticmethod
    def _run_step(step: Step, values: dict[str, Any]) -> None:
        result = step.function(*(values[name] for name in step.inputs))
        values.update(
            zip(step.outputs, result if isinstance(result, tuple) else [result], strict=False)
        )


def _load_constant(tensor: onnx.TensorProto, device: torch.device | str) -> Any:
    array = numpy_helper.to_array(tensor)
    if tensor.data_type == onnx.TensorProto.INT64:
        return array.tolist()
    return torch.tensor(array, device=device)


def _create_step(node: onnx.NodeProto, optimize: bool) -> Step:
    function = bind_operator(node)
    if optimize and node.op_type == "QuantizeLinear":
        function = _skip_quantization
    elif optimize and node.op_type == "DequantizeLinear":
        function = partial(_dequantize_weights, function)
    elif not optimize and node.op_type in ("Conv", "MatMul", "AveragePool", "Resize"):
        function = partial(_run_in_fp32, function)
    return Step(node.op_type, function, list(node.input), list(node.output))


def _skip_quantization(values: Tensor, *_: Tensor) -> Tensor:
    return values


def _dequantize_weights(
    dequantize: Callable[..., Tensor], values: Tensor, *parameters: Tensor
) -> Tensor:
    return values if values.is_floating_point() else dequantize(values, *parameters)


def _run_in_fp32(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Call `function` in FP32 and round its result, since most CPUs multiply FP16 very slowly."""
    fp32_inputs = (value.float() if isinstance(value, Tensor) else value for value in inputs)
    return function(*fp32_inputs).to(inputs[0].dtype)


def _fuse_steps(steps: list[Step], constants: dict[str, Any]) -> list[Step]:
    """Fuse linear layers and attention, and store convolution weights channels-last."""
    use_counts = Counter(name for step in steps for name in step.inputs)
    fused: dict[str, Step] = {}  # by the name of the first output, in execution order

    def get_sole_producer(step: Step, operator: str) -> Step | None:
        producer = fused.get(step.inputs[0])
        is_only_consumer = use_counts[step.inputs[0]] == 1
        return producer if producer and producer.operator == operator and is_only_consumer else None

    for step in steps:
        if step.operator == "Conv" and step.inputs[1] in constants:
            weight = constants[step.inputs[1]]
            constants[step.inputs[1]] = weight.contiguous(memory_format=torch.channels_last)
        elif step.operator == "Add" and (matmul := get_sole_producer(step, "MatMul")):
            bias = constants.get(step.inputs[1])
            if bias is not None and bias.ndim == 1 and matmul.inputs[1] in constants:
                del fused[matmul.outputs[0]]
                step = Step(
                    "Linear", compute_linear, [*matmul.inputs, step.inputs[1]], step.outputs
                )
        elif (
            step.operator == "MatMul"
            and (softmax := get_sole_producer(step, "Softmax"))
            and (scores := get_sole_producer(softmax, "MatMul"))
        ):
            del fused[softmax.outputs[0]], fused[scores.outputs[0]]
            step = Step(
                "Attention", compute_attention, [*scores.inputs, step.inputs[1]], step.outputs
            )
        fused[step.outputs[0]] = step
    return list(fused.values())
