"""ResNet (He et al., arXiv 1512.03385), with the stride on each block's first 3x3 convolution."""

from typing import Literal

from torch import Tensor, nn
from torch.nn import functional

from edgeseg.models.dimensions import STAGE_STRIDES, StageCounts, StageWidths, Width
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import ConvNorm, ConvNormRelu, to_channels_first, to_channels_last


class ResNetConfig(EncoderConfig):
    """The settings of `ResNet`. Each tuple has one value for each of the four stages."""

    kind: Literal["resnet"] = "resnet"
    widths: StageWidths
    depths: StageCounts
    stem_width: Width = 64
    bottleneck: bool = True

    @property
    def feature_widths(self) -> tuple[int, ...]:
        return self.widths

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return STAGE_STRIDES

    def build_encoder(self) -> nn.Module:
        return ResNet(self)


class Block(nn.Module):
    """A basic or bottleneck residual block."""

    def __init__(self, in_width: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        keeps_shape = in_width == width and stride == 1
        self.shortcut = nn.Identity() if keeps_shape else ConvNorm(in_width, width, 1, stride)
        if bottleneck:
            self.branch = nn.Sequential(
                ConvNormRelu(in_width, width // 4, 1),
                ConvNormRelu(width // 4, width // 4, 3, stride),
                ConvNorm(width // 4, width, 1),
            )
        else:
            self.branch = nn.Sequential(
                ConvNormRelu(in_width, width, 3, stride), ConvNorm(width, width, 3)
            )

    def forward(self, feature_map: Tensor) -> Tensor:
        return functional.relu(self.branch(feature_map) + self.shortcut(feature_map))


class ResNet(nn.Module):
    """The four-stage ResNet that `config` describes."""

    def __init__(self, config: ResNetConfig) -> None:
        super().__init__()
        self.stem = ConvNormRelu(3, config.stem_width, 7, 2)
        self.stages = nn.ModuleList()
        in_width = config.stem_width
        for stage_index, (width, depth) in enumerate(
            zip(config.widths, config.depths, strict=True)
        ):
            first_block = Block(in_width, width, 2 if stage_index else 1, config.bottleneck)
            other_blocks = (Block(width, width, 1, config.bottleneck) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(first_block, *other_blocks))
            in_width = width

    def forward(self, feature_map: Tensor) -> list[Tensor]:
        """Map normalized images to feature maps at strides 4, 8, 16 and 32."""
        feature_map = to_channels_last(
            functional.max_pool2d(to_channels_first(self.stem(feature_map)), 3, 2, 1)
        )
        features = []
        for stage in self.stages:
            feature_map = stage(feature_map)
            features.append(feature_map)
        return features
