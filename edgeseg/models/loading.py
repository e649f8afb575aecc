"""Loading a network from an architecture name, a checkpoint or another library's model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from edgeseg import starter
from edgeseg.arguments import require_nonempty
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.model_file.metadata import RANDOM_WEIGHTS_TERMS
from edgeseg.model_file.onnx_file import is_model_file
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.checkpoint import load_checkpoint
from edgeseg.models.importing.hub import WEIGHT_FILES, is_hub_id
from edgeseg.models.importing.mmseg import load_mmseg
from edgeseg.models.importing.transformers import TransformersModel
from edgeseg.models.network import Network
from edgeseg.models.presets import PRESETS, get_preset
from edgeseg.parameters import format_parameter

RANDOM_WEIGHTS = "random"
PICKLE_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")


def load_network(
    model: PathLike,
    weights: PathLike | None = None,
    encoder: PathLike | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Network:
    """Return a network in FP32 and evaluation mode on the CPU.

    Trained weights are an edgeseg checkpoint, an MMSegmentation checkpoint, or the directory or
    Hugging Face id of a transformers model.

    Args:
        model: trained weights, or an architecture name.
        weights: for an architecture name, trained weights or "random". The starter's architecture
            defaults to the starter weights.
        encoder: for random weights, the directory or id of a pretrained encoder.
        settings: for random weights, overrides of the architecture's settings.
    """
    require_nonempty(model=model, weights=weights, encoder=encoder)
    name = str(model)
    if name not in PRESETS and weights is not None:
        if not Path(name).suffix and not Path(name).exists() and not is_hub_id(name):
            get_preset(name)
        raise EdgesegError(
            f"{format_parameter('weights', str(weights))} is valid only with an architecture "
            f"name; got {format_parameter('model', name)}.",
            f"Omit {format_parameter('weights')}.",
        )
    if weights == RANDOM_WEIGHTS:
        builder = ModelBuilder(name, encoder, settings)
        return builder.build_network(replace(builder.build_metadata(), terms=RANDOM_WEIGHTS_TERMS))
    if encoder or settings:
        raise EdgesegError(
            "Trained weights bring their own encoder and settings; got "
            f"{format_parameter('model', name)}.",
            f"Omit {format_parameter('encoder')} and {format_parameter('settings', flag='--set')}.",
        )
    if name in PRESETS and weights is None and name != starter.ARCHITECTURE:
        raise EdgesegError(
            f"No weights ship for {name}.",
            f"Give yours as {format_parameter('weights')}, train a model first, or use "
            f"{format_parameter('weights', RANDOM_WEIGHTS)} for timing.",
        )
    network = _load_trained_network(str(weights or name))
    architecture = network.metadata.architecture
    # An imported model that matches no preset has its family as its architecture name.
    if name in PRESETS and architecture not in (name, name.rpartition("_")[0]):
        raise EdgesegError(
            f"{weights} holds a {architecture}, not a {name}.",
            f"Give it as {format_parameter('model')}.",
        )
    return network


def _load_trained_network(name: str) -> Network:
    path = Path(name)
    if name == starter.ARCHITECTURE:
        return load_checkpoint(starter.CHECKPOINT)
    if is_model_file(name):
        raise EdgesegError(f"{name} is already exported.", "Give its .safetensors checkpoint.")
    if path.is_dir() or is_hub_id(name):
        return TransformersModel(name).load_segformer()
    if path.name in WEIGHT_FILES and path.with_name("config.json").exists():
        return TransformersModel(str(path.parent)).load_segformer()
    if path.suffix in PICKLE_SUFFIXES:
        return load_mmseg(path)
    if not path.suffix and not path.exists() and len(path.parts) == 1:
        get_preset(name)
    return load_checkpoint(path)
