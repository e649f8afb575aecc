"""The baseline for comparisons: a `torch.onnx.export` graph, with preprocessing in NumPy."""

from collections.abc import Sequence
from pathlib import Path
from unittest.mock import patch

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from edgeseg.export.passes.layout import cancel_transposes
from edgeseg.export.passes.simplify import simplify_graph
from edgeseg.export.passes.tokens import flatten_to_tokens
from edgeseg.export.rewrites.pointwise import make_linear_layers_pointwise
from edgeseg.export.trace import OPSET, suppress_exporter_warnings
from edgeseg.imaging.preprocess import Image
from edgeseg.model_file.metadata import Metadata
from edgeseg.models.layers import (
    Projection,
    resize_feature_map,
    to_channels_first,
    to_channels_last,
)
from edgeseg.models.loading import load_network
from edgeseg.models.network import Network


def _project_channels_first(
    self: Projection, levels: Sequence[Tensor], grid: Sequence[int]
) -> Tensor:
    concatenated = torch.cat(
        [to_channels_first(resize_feature_map(level, grid)) for level in levels], 1
    )
    return self.norm(self.linear(to_channels_last(concatenated)))


def load_unnormalized_network(model: str) -> Network:
    """Load the architecture or checkpoint `model`, for input that the caller has normalized."""
    network = load_network(model)
    network.set_submodule("normalise", torch.nn.Identity(), strict=True)
    return network


def export_baseline(model: str, directory: Path, dtype: torch.dtype = torch.float32) -> Path:
    """Export a model without edgeseg's rewrites, in other libraries' layout. Return the path.

    edgeseg's layers are channels-last, so a direct export would spend a third of its time in
    Transpose nodes. The graph's input is the output of `normalize_frame`.

    Args:
        model: An architecture name or a checkpoint.
        directory: The output directory. An earlier export in it is reused.
        dtype: The type of the graph's weights and input.
    """
    path = directory / f"plain-{dtype.itemsize * 8}.onnx"
    if path.exists():
        return path
    network = load_unnormalized_network(model)
    size = network.metadata.size
    make_linear_layers_pointwise(network.requires_grad_(False).to(dtype))
    with suppress_exporter_warnings(), patch.object(Projection, "forward", _project_channels_first):
        example = torch.zeros(1, size.height, size.width, 3, dtype=dtype)
        program = torch.onnx.export(network.eval(), (example,), opset_version=OPSET, verbose=False)
    assert program is not None
    for graph_pass in (simplify_graph, cancel_transposes, flatten_to_tokens, simplify_graph):
        graph_pass(program.model)
    program.save(path, external_data=False)
    return path


def normalize_frame(frame: Image, metadata: Metadata) -> NDArray[np.float32]:
    """Convert a uint8 BGR `frame` to normalized RGB (1, height, width, 3), as `metadata` says."""
    mean, std = (np.array(values, np.float32) for values in (metadata.mean, metadata.std))
    rgb = cv2.cvtColor(cv2.resize(frame, metadata.size), cv2.COLOR_BGR2RGB)
    return ((rgb.astype(np.float32) - mean) / std)[None]
