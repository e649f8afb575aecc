"""Building the initial network of a training run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from edgeseg.data.class_matching import is_same_class
from edgeseg.data.dataset import Dataset
from edgeseg.files import PathLike
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Windows
from edgeseg.model_file.metadata import Metadata, generate_distinct_colors
from edgeseg.models.builder import ModelBuilder, build_seeded_network
from edgeseg.models.loading import RANDOM_WEIGHTS, load_network
from edgeseg.models.network import Network
from edgeseg.models.presets import PRESETS
from edgeseg.models.weights import load_weights
from edgeseg.training.recipe import WeightSource

log = logging.getLogger(__name__)


class ModelInitializer:
    """Builds a network from random weights, a pretrained encoder or a trained model.

    Args:
        model: an architecture name or trained weights, as for `load_network`.
        weights: the trained weights or "random", if `model` is an architecture name.
        encoder: the directory or Hugging Face id of a pretrained encoder.
        settings: overrides of the model's settings.

    Attributes:
        config: the model's configuration, with `settings` applied.
        trained_metadata: the metadata of the trained model, or None if the decoder is new.
        weight_source: where the weights come from, which selects the default learning rate.
    """

    def __init__(
        self,
        model: PathLike,
        weights: PathLike | None,
        encoder: PathLike | None,
        settings: Mapping[str, Any],
    ) -> None:
        self._source: ModelBuilder | Network
        self._loaded_module: nn.Module = nn.Identity()
        if model in PRESETS and weights in (None, RANDOM_WEIGHTS):
            self._source = ModelBuilder(str(model), encoder, settings)
            self.config, self._metadata = self._source.config, self._source.build_metadata()
        else:
            self._source = load_network(model, weights, encoder)
            self.config = self._source.config.apply_overrides(settings)
            self._metadata = self._source.metadata
        self.trained_metadata = self._metadata if isinstance(self._source, Network) else None
        self.weight_source: WeightSource = (
            "imported" if self._metadata.imported else "own" if self.trained_metadata else "random"
        )

    def build_metadata(self, dataset: Dataset, size: Size, windows: Windows | None) -> Metadata:
        """Return the metadata of the model to train, without earlier scores or INT8 configuration.

        Args:
            dataset: supplies the classes, colors, input range and licence terms.
            size: the input size.
            windows: the sliding windows, or None.
        """
        source_metadata = self._metadata
        terms = (
            source_metadata.terms
            if dataset.terms in source_metadata.terms
            else f"{source_metadata.terms} {dataset.terms}".strip()
        )
        return replace(
            source_metadata,
            config=self.config.model_dump(),
            classes=dataset.classes,
            colours=dataset.colors or generate_distinct_colors(len(dataset.classes)),
            size=size,
            windows=windows,
            scores={},
            quantization=None,
            terms=terms,
            input_range=dataset.input_range,
            stretch_range=None,
        )

    def get_weight_fingerprint(self) -> list[bytes]:
        """Return values that identify the weights that `build_network` loaded."""
        return [
            weight.detach().ravel()[:16].numpy().tobytes()
            for weight in self._loaded_module.parameters()
        ]

    def build_network(self, metadata: Metadata, seed: int) -> Network:
        """Return the initial network. A trained classifier keeps the rows of matching classes.

        Args:
            metadata: the result of `build_metadata`.
            seed: the seed of the weights that are not loaded.
        """
        if isinstance(self._source, ModelBuilder):
            network = self._source.build_network(metadata, seed)
            if self._source.pretrained:
                self._loaded_module = network.encoder
            return network
        self._loaded_module = self._source
        network, tensors = build_seeded_network(metadata, seed), self._source.state_dict()
        old_index_by_new = _match_classes(self._metadata.classes, metadata.classes)
        if len(old_index_by_new) < len(metadata.classes):
            log.info(
                "The classifier is new for %d classes.",
                len(metadata.classes) - len(old_index_by_new),
            )
        for name, new_tensor in network.state_dict().items():
            if "classifier" in name and new_tensor.shape[1:] == tensors[name].shape[1:]:
                new_tensor[list(old_index_by_new)] = tensors[name][list(old_index_by_new.values())]
                tensors[name] = new_tensor
        load_weights(network, tensors, "The model with these settings")
        return network


def _match_classes(old_names: Sequence[str], new_names: Sequence[str]) -> dict[int, int]:
    """Map the index of each new class to its old index, if the model already has the class."""
    if len(old_names) == len(new_names) and all(map(is_same_class, old_names, new_names)):
        return dict(enumerate(range(len(old_names))))
    old_index_by_name = {name.casefold(): index for index, name in enumerate(old_names)}
    names = enumerate(name.casefold() for name in new_names)
    return {index: old_index_by_name[name] for index, name in names if name in old_index_by_name}
