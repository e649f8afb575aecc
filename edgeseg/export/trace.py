"""Upsampling and argmax inside the graph, for consumers that have no edgeseg runtime."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import onnx_ir as ir
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.errors import EdgesegError
from edgeseg.export.passes.layout import cancel_transposes
from edgeseg.export.passes.qdq import LAYER
from edgeseg.export.passes.simplify import simplify_graph
from edgeseg.export.passes.tokens import flatten_to_tokens
from edgeseg.model_file.onnx_file import INPUT_NAME
from edgeseg.models.network import Network


class MaskOutput(nn.Module):
    """From uint8 BGR (batch, height, width, 3) to uint8 class indices (batch, height, width)."""

    def __init__(self, network: Network) -> None:
        super().__init__()
        if len(network.metadata.classes) > 256:
            raise EdgesegError("`--output mask` is uint8, for up to 256 classes. Export logits.")
        self.network = network

    def forward(self, images: Tensor) -> Tensor:
        logits = functional.interpolate(self.network(images), images.shape[1:3], mode="bilinear")
        # TensorRT casts to uint8 only from a float.
        return logits.argmax(1).float().to(torch.uint8)


# From a PyTorch module to a static FP32 ONNX graph.


OPSET = 20  # the newest that every TensorRT 10 reads
IR_VERSION = 9  # the one that opset 20 came with


def trace(network: Network, output: str = "logits", batch: int = 1) -> ir.Model:
    """Export at the network's size. Shapes and everything else constant become weights."""
    size = network.metadata.size
    image = torch.zeros(batch, size.height, size.width, 3, dtype=torch.uint8)
    with suppress_exporter_warnings():
        program = torch.onnx.export(
            MaskOutput(network).eval() if output == "mask" else network,
            (image,),
            input_names=[INPUT_NAME],
            output_names=[output],
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    model = program.model
    _name_layers(model.graph)
    simplify_graph(model)
    cancel_transposes(model)
    flatten_to_tokens(model)
    simplify_graph(model)
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "edgeseg", None
    return model


def _name_layers(graph: ir.Graph) -> None:
    for name, weight in graph.initializers.items():
        for node in weight.consumers():
            for user in node.successors() if node.op_type == "Transpose" else [node]:
                if user.op_type in ("Conv", "MatMul") and name.endswith(".weight"):
                    user.metadata_props[LAYER] = name.removeprefix("network.").removesuffix(
                        ".weight"
                    )


@contextmanager
def suppress_exporter_warnings() -> Iterator[None]:
    """Hide its notes on torchvision and on its own deprecations, which no user can act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)
