"""Building an untrained network from an architecture name and an optional pretrained encoder."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from edgeseg.arguments import require_nonempty
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import (
    MAX_CLASSES,
    Metadata,
    generate_distinct_colors,
    make_placeholder_name,
)
from edgeseg.models.config import ModelConfig
from edgeseg.models.importing.transformers import TransformersModel
from edgeseg.models.network import Network, build_meta_network
from edgeseg.models.presets import PAPER_CLASSES, PAPER_SIZE, get_preset
from edgeseg.parameters import format_parameter


class ModelBuilder:
    """Builds the metadata and the network of an architecture.

    Args:
        architecture: a key of `PRESETS`.
        encoder: the directory or Hugging Face id of a pretrained encoder, to replace the preset's.
        settings: overrides of the encoder's and the decoder's settings, by name.
    """

    def __init__(
        self,
        architecture: str,
        encoder: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        require_nonempty(encoder=encoder)
        self.architecture, config = architecture, get_preset(architecture)
        self.pretrained = TransformersModel(str(encoder)) if encoder else None
        if self.pretrained:
            config = ModelConfig(encoder=self.pretrained.encoder, decoder=config.decoder)
        self.config = config.apply_overrides(settings or {})

    def build_metadata(
        self, classes: Sequence[str] | int = PAPER_CLASSES, size: Size | None = None
    ) -> Metadata:
        """Return the metadata of an untrained model.

        Args:
            classes: the class names, or a class count for placeholder names.
            size: the input size. The default is the valid size that is nearest to 512x512.
        """
        if isinstance(classes, int):
            if not 2 <= classes <= MAX_CLASSES:
                raise EdgesegError(
                    f"{format_parameter('classes')} must be from 2 to {MAX_CLASSES}; got {classes}."
                )
            classes = [make_placeholder_name(index) for index in range(classes)]
        pretrained = self.pretrained
        return Metadata(
            self.architecture,
            self.config.model_dump(),
            tuple(classes),
            generate_distinct_colors(len(classes)),
            size or self.config.get_nearest_size(PAPER_SIZE),
            pretrained.normalization["mean"] if pretrained else Metadata.mean,
            pretrained.normalization["std"] if pretrained else Metadata.std,
            terms=pretrained.terms if pretrained else "",
            imported=pretrained is not None,
        )

    def build_network(self, metadata: Metadata, seed: int = 0) -> Network:
        """Return a network whose weights are random, apart from those of a pretrained encoder.

        Args:
            metadata: the result of `build_metadata`, possibly with other fields replaced.
            seed: the seed of the random weights.
        """
        network = build_seeded_network(metadata, seed)
        if self.pretrained:
            self.pretrained.load_encoder(network.encoder)
        return network


def build_seeded_network(metadata: Metadata, seed: int) -> Network:
    """Return a network in evaluation mode, without changing PyTorch's global random state.

    Args:
        metadata: the description of the network.
        seed: the seed of its random weights.
    """
    build_meta_network(metadata)  # Checks the parameter count before memory is allocated.
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return Network(metadata).eval()
