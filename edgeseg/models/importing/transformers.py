"""Importing encoders and SegFormer models in the format of Hugging Face's transformers."""

import torch
from torch import Tensor, nn

from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import Metadata, generate_distinct_colors
from edgeseg.models.config import ModelConfig
from edgeseg.models.decoders.segformer import SegFormerConfig, SegFormerDecoder
from edgeseg.models.importing import transformers_config
from edgeseg.models.importing.hub import ModelRepository
from edgeseg.models.importing.key_mapping import select_key_mapping
from edgeseg.models.importing.metadata import (
    NVIDIA_TERMS,
    add_background_class,
    sanitize_class_names,
    wrap_config_errors,
)
from edgeseg.models.importing.transformers_keys import list_key_mappings
from edgeseg.models.network import Network, build_meta_network
from edgeseg.models.presets import PAPER_SIZE, infer_architecture_name
from edgeseg.models.weights import BATCH_COUNTER_KEY, load_weights
from edgeseg.parameters import format_parameter

NON_ENCODER_KEY_PATTERN = r"^(classifier|decode_head)\.|(^|\.)pooler\.|\.(mask|cls)_token$"


class TransformersModel:
    """A model in the format of transformers. Its weights are not fetched until they are loaded.

    Args:
        name: a directory or a Hugging Face id.
    """

    def __init__(self, name: str) -> None:
        self._repository = repository = ModelRepository(name)
        self.name = name
        if (config := repository.read_json("config.json")) is None:
            raise EdgesegError(
                f"{name} has no config.json, so it is not a transformers model.",
                "For a training run, give its best.safetensors.",
            )
        self._config = config
        with wrap_config_errors(name):
            self.encoder = transformers_config.read_encoder_config(config, name)
            self._model_type: str = config["model_type"]
            self._processor = repository.read_json("preprocessor_config.json") or (
                repository.read_json("processor_config.json") or {}
            ).get("image_processor", {})
            self.normalization = transformers_config.read_normalization(
                self._processor, self._model_type
            )
        self.terms = NVIDIA_TERMS if self._model_type == "segformer" else ""

    def load_encoder(self, encoder: nn.Module) -> None:
        """Load the weights into `encoder`, a module that was built from `self.encoder`."""
        self._load_weights(
            nn.ModuleDict({"encoder": encoder}), self._read_tensors(), NON_ENCODER_KEY_PATTERN
        )

    def load_segformer(self) -> Network:
        """Return the whole network, which must be a SegFormer with its head."""
        tensors = self._read_tensors() if self._model_type == "segformer" else {}
        if not any(name.startswith("decode_head.") for name in tensors):
            raise EdgesegError(
                f"{self.name} is an encoder, with no SegFormer head.",
                f"Train an architecture on it, with {format_parameter('encoder', self.name)}.",
            )
        with wrap_config_errors(self.name):
            # transformers omits id2label for its default of two unnamed classes.
            labels = self._config.get("id2label") or {"0": "", "1": ""}
            names = [labels[str(index)] for index in range(len(labels))]
            decoder = SegFormerConfig(head_width=self._config["decoder_hidden_size"])
        if len(names) == 1:
            add_background_class(tensors, "decode_head.classifier", 0.5)
            names = ["background", names[0].replace("LABEL_0", "foreground")]
        config = ModelConfig(encoder=self.encoder, decoder=decoder)
        classes = sanitize_class_names(names, self.name)
        network = build_meta_network(
            Metadata(
                infer_architecture_name(config),
                config.model_dump(),
                classes,
                generate_distinct_colors(len(classes)),
                config.get_nearest_size(
                    transformers_config.read_input_size(self._processor, PAPER_SIZE)
                ),
                self.normalization["mean"],
                self.normalization["std"],
                terms=self.terms,
                imported=True,
            )
        )
        self._load_weights(network, tensors)
        # transformers concatenates the coarsest level first.
        assert isinstance(network.decoder, SegFormerDecoder)
        fuse = network.decoder.fuse
        fuse.linear.weight.data = torch.cat(fuse.linear.weight.data.split(fuse.widths, 1)[::-1], 1)
        return network

    def _read_tensors(self) -> dict[str, Tensor]:
        with wrap_config_errors(self.name):
            return self._repository.read_tensors()

    def _load_weights(
        self,
        module: nn.Module,
        tensors: dict[str, Tensor],
        ignored_pattern: str = BATCH_COUNTER_KEY,
    ) -> None:
        map_key = select_key_mapping(list_key_mappings(self._model_type), module, tensors)
        load_weights(module, tensors, self.name, map_key, ignored_pattern)
