"""The decoder of SegFormer (Xie et al., arXiv 2105.15203)."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from edgeseg.models.decoders.base import Decoder, DecoderConfig
from edgeseg.models.dimensions import Width
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import ChannelDropout, ConvNormRelu, Projection
from edgeseg.settings import UnitFraction


class SegFormerConfig(DecoderConfig):
    """The settings of `SegFormerDecoder`."""

    kind: Literal["segformer"] = "segformer"
    head_width: Width
    # MMSegmentation applies BatchNorm and ReLU after each level's projection.
    level_norm: bool = False
    dropout: UnitFraction = 0.1

    def build_decoder(self, encoder: EncoderConfig, class_count: int) -> Decoder:
        return SegFormerDecoder(self, encoder.feature_widths, class_count)


class SegFormerDecoder(Decoder):
    """Projects each level to one width, and fuses the levels at the finest resolution."""

    def __init__(self, config: SegFormerConfig, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        width = config.head_width
        self.levels = nn.ModuleList(
            ConvNormRelu(in_width, width, 1) if config.level_norm else nn.Linear(in_width, width)
            for in_width in widths
        )
        self.fuse = Projection([width] * len(widths), width)
        self.dropout = ChannelDropout(config.dropout)
        self.classifier = nn.Linear(width, class_count)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Map four levels of features to logits at stride 4."""
        levels = [
            project(feature_map) for project, feature_map in zip(self.levels, features, strict=True)
        ]
        fused = functional.relu(self.fuse(levels, levels[0].shape[1:3]))
        return self.classifier(self.dropout(fused)), []
