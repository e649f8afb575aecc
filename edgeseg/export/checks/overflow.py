"""Which operations of a graph do not fit in FP16."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import torch

from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Image
from edgeseg.runtime.backends.pytorch.interpreter import Interpreter

LIMIT = 65504 / 2  # half of FP16's range, since other frames can go higher than those checked


@torch.no_grad()
def find_overflowing_nodes(graph: onnx.GraphProto, frames: Sequence[Image]) -> set[str]:
    """The nodes of an FP32 graph that read or write a tensor near FP16's limit.

    CPUs widen FP16, and so would not show an overflow.
    """
    large: set[str] = set()

    def observe(name: str, values: Any) -> None:
        if isinstance(values, torch.Tensor) and values.is_floating_point() and values.numel():
            peak = max(-values.min().item(), values.max().item())
            if not peak < float("inf"):
                raise EdgesegError(f"This model overflows even in FP32, at {name}.")
            if peak >= LIMIT:
                large.add(name)

    interpreter = Interpreter(graph)
    for name, values in interpreter.constants.items():
        observe(name, values)
    # A covered lens and the sun are the extremes that every camera meets.
    for frame in (*frames, *(np.full_like(frames[0], level) for level in (0, 255))):
        interpreter.run_image(frame, observe)

    kept = {node.name for node in graph.node if large.intersection([*node.input, *node.output])}
    # TensorRT fuses attention only where no cast comes between its three nodes.
    producers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        if (softmax := producers.get(node.input[0])) and softmax.op_type == "Softmax":
            attention = {producers[softmax.input[0]].name, softmax.name, node.name}
            if attention & kept:
                kept |= attention
    return kept
