"""The Mix Transformer of SegFormer (Xie et al., arXiv 2105.15203), which is also PVTv2."""

import math
import operator
from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn

from edgeseg.models.dimensions import STAGE_STRIDES, Epsilon, StageCounts, StageDepths, StageWidths
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import (
    EPSILON,
    Attention,
    Conv,
    DropPath,
    MixFFN,
    build_layer_norm,
    compute_drop_path_rates,
)
from edgeseg.settings import UnitFraction


class MiTConfig(EncoderConfig):
    """The settings of `MiT`. Each tuple has one value for each of the four stages."""

    kind: Literal["mit"] = "mit"
    widths: StageWidths
    depths: StageDepths
    heads: StageCounts = (1, 2, 5, 8)
    reductions: StageCounts = (8, 4, 2, 1)
    expansions: StageCounts = (4, 4, 4, 4)
    epsilon: Epsilon = EPSILON
    drop_path: UnitFraction = 0.1

    @property
    def feature_widths(self) -> tuple[int, ...]:
        return self.widths

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return STAGE_STRIDES

    @property
    def feature_heads(self) -> tuple[int, ...]:
        return self.heads

    @property
    def size_divisor(self) -> int:
        return math.lcm(*map(operator.mul, STAGE_STRIDES, self.reductions))

    def build_encoder(self) -> nn.Module:
        return MiT(self)


class PatchEmbedding(nn.Module):
    """A strided convolution followed by LayerNorm."""

    def __init__(self, conv: Conv, epsilon: float) -> None:
        super().__init__()
        self.conv = conv
        self.norm = build_layer_norm(conv.out_channels, epsilon)

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.norm(self.conv(feature_map))


class Block(nn.Module):
    """A transformer block whose keys and values come from a downsampled feature map."""

    def __init__(self, config: MiTConfig, stage_index: int, drop_path: float) -> None:
        super().__init__()
        width, reduction = config.widths[stage_index], config.reductions[stage_index]
        self.attention_norm = build_layer_norm(width, config.epsilon)
        self.shrink = (
            PatchEmbedding(Conv(width, width, reduction, reduction), config.epsilon)
            if reduction > 1
            else nn.Identity()
        )
        self.attention = Attention(width, width, config.heads[stage_index])
        self.ffn_norm = build_layer_norm(width, config.epsilon)
        self.ffn = MixFFN(width, config.expansions[stage_index])
        self.drop_path = DropPath(drop_path)

    def forward(self, feature_map: Tensor) -> Tensor:
        normalized = self.attention_norm(feature_map)
        feature_map = feature_map + self.drop_path(
            self.attention(normalized, self.shrink(normalized))
        )
        return feature_map + self.drop_path(self.ffn(self.ffn_norm(feature_map)))


class Stage(nn.Module):
    """A patch embedding, transformer blocks and a final LayerNorm."""

    def __init__(self, conv: Conv, blocks: Sequence[Block], epsilon: float) -> None:
        super().__init__()
        self.patches = PatchEmbedding(conv, epsilon)
        self.blocks = nn.Sequential(*blocks)
        self.norm = build_layer_norm(conv.out_channels, epsilon)

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.norm(self.blocks(self.patches(feature_map)))


class MiT(nn.Module):
    """The four-stage Mix Transformer that `config` describes."""

    def __init__(self, config: MiTConfig) -> None:
        super().__init__()
        rates = iter(compute_drop_path_rates(config.drop_path, sum(config.depths)))
        self.stages = nn.ModuleList()
        for stage_index, width in enumerate(config.widths):
            conv = (
                Conv(config.widths[stage_index - 1], width, 3, 2, 1)
                if stage_index
                else Conv(3, width, 7, 4, 3)
            )
            blocks = [
                Block(config, stage_index, next(rates)) for _ in range(config.depths[stage_index])
            ]
            self.stages.append(Stage(conv, blocks, config.epsilon))

    def forward(self, feature_map: Tensor) -> list[Tensor]:
        """Map normalized images to feature maps at strides 4, 8, 16 and 32."""
        features = []
        for stage in self.stages:
            feature_map = stage(feature_map)
            features.append(feature_map)
        return features
