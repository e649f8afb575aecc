"""Decoders, which convert an encoder's feature maps to logits."""

from edgeseg.models.decoders.base import DecoderConfig
from edgeseg.models.decoders.sasformer import SASFormerConfig
from edgeseg.models.decoders.segformer import SegFormerConfig
from edgeseg.models.decoders.setr import MLAConfig, UpConfig

# By the `kind` that checkpoints store.
DECODERS: dict[str, type[DecoderConfig]] = {
    "sasformer": SASFormerConfig,
    "segformer": SegFormerConfig,
    "setr_up": UpConfig,
    "setr_mla": MLAConfig,
}
