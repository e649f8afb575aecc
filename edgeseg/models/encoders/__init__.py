"""Encoders, which convert normalized images to a list of feature maps."""

from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.resnet import ResNetConfig
from edgeseg.models.encoders.vit import ViTConfig

# By the `kind` that checkpoints store.
ENCODERS: dict[str, type[EncoderConfig]] = {
    "mit": MiTConfig,
    "resnet": ResNetConfig,
    "vit": ViTConfig,
}
