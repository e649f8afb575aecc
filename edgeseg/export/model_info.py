"""What `edgeseg info` reports: a model's size, cost and metadata."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from edgeseg import starter
from edgeseg.errors import EdgesegError
from edgeseg.export.rewrites import rewrite_network
from edgeseg.files import PathLike
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import Costs, Metadata
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.loading import load_network
from edgeseg.models.macs import count_gmacs
from edgeseg.models.network import build_meta_network, count_parameters
from edgeseg.models.presets import PAPER_CLASSES, PRESETS


def get_model_info(
    model: PathLike,
    classes: int | None = None,
    size: Size | None = None,
    encoder: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Metadata:
    """The facts of trained weights, or of an architecture."""
    is_changed = classes is not None or encoder or settings
    if model in PRESETS and (model != starter.ARCHITECTURE or is_changed):
        blueprint = ModelBuilder(str(model), encoder, settings)
        metadata = blueprint.build_metadata(PAPER_CLASSES if classes is None else classes)
    else:
        metadata = load_network(model, None, encoder, settings).metadata
        if classes is not None:
            raise EdgesegError(f"{model} has its own classes. Leave out --classes.")
    metadata = replace(metadata, size=size or metadata.size)
    return replace(metadata, costs=compute_complexity(metadata))


def compute_preset_complexities() -> dict[str, Costs]:
    """The costs of every preset, as the papers count them."""
    return {name: compute_complexity(ModelBuilder(name).build_metadata()) for name in PRESETS}


def compute_complexity(metadata: Metadata) -> Costs:
    network = build_meta_network(metadata).to("meta")
    network.config.check_size(metadata.size)
    return {
        "params": count_parameters(network),
        "gmacs": count_gmacs(network),
        "gmacs_exported": count_gmacs(rewrite_network(network)),
    }
