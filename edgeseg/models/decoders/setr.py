"""The three decoders of SETR (Zheng et al., arXiv 2012.15840).

A classifier commutes with bilinear upsampling, so each classifier runs before the last upsampling.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator
from torch import Tensor, nn

from edgeseg.errors import EdgesegError
from edgeseg.models.decoders.base import Decoder, DecoderConfig
from edgeseg.models.dimensions import Count, Depth, StageDepths, Width
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import ConvNormRelu, build_layer_norm, upsample_feature_map

# The layer indices are those of ViT-Large. They are scaled in proportion for other depths.
LARGE_DEPTH = 24
AUXILIARY_LAYERS = (9, 14, 19)
MLA_LAYERS = (5, 11, 17, 23)


class SETRConfig(DecoderConfig):
    """The base of SETR's decoder settings. These decoders read layers of one shape."""

    def check_encoder(self, encoder: EncoderConfig) -> None:
        if not encoder.is_single_scale:
            raise EdgesegError(
                f"SETR needs a single-scale encoder, such as ViT or DINOv2; got {encoder.kind}.",
                "Use this encoder with a SASFormer or SegFormer architecture.",
            )


class UpConfig(SETRConfig):
    """The settings of the Naive and PUP decoders: `convs` convolutions, each upsampled `scale`x."""

    kind: Literal["setr_up"] = "setr_up"
    head_width: Width
    convs: Count
    kernel: Annotated[Literal[1, 3], BeforeValidator(int)]
    scale: Count
    # False if the last upsampling would reach the input size, since the runtime performs that one.
    upsample_logits: bool
    layer: Depth | None = None

    @property
    def family(self) -> str:
        return "setr_naive" if self.convs == 1 else "setr_pup"

    def build_decoder(self, encoder: EncoderConfig, class_count: int) -> Decoder:
        return UpDecoder(self, encoder.feature_widths, class_count)


class MLAConfig(SETRConfig):
    """The settings of `MLADecoder`."""

    kind: Literal["setr_mla"] = "setr_mla"
    head_width: Width
    stream_width: Width
    scale: Count = 4
    layers: StageDepths | None = None

    def build_decoder(self, encoder: EncoderConfig, class_count: int) -> Decoder:
        return MLADecoder(self, encoder.feature_widths, class_count)


def _scale_layer_indices(layers: Sequence[int], depth: int) -> list[int]:
    return [max(0, (layer + 1) * depth // LARGE_DEPTH - 1) for layer in layers]


def _require_layers(layers: Sequence[int], depth: int) -> None:
    if max(layers) >= depth:
        raise EdgesegError(
            f"The decoder reads layer {max(layers)} of an encoder that has {depth}.",
            f"Give layer indices below {depth}.",
        )


class UpHead(nn.Module):
    """Alternates convolutions and upsampling, and classifies the result.

    Args:
        config: the head's settings.
        in_width: the input's channel count.
        class_count: the number of classes.
    """

    def __init__(self, config: UpConfig, in_width: int, class_count: int) -> None:
        super().__init__()
        self.config = config
        self.norm = build_layer_norm(in_width)
        self.convs = nn.ModuleList(
            ConvNormRelu(config.head_width if index else in_width, config.head_width, config.kernel)
            for index in range(config.convs)
        )
        self.classifier = nn.Linear(config.head_width, class_count)

    def forward(self, feature_map: Tensor) -> Tensor:
        feature_map = self.norm(feature_map)
        for index, conv in enumerate(self.convs):
            feature_map = conv(
                upsample_feature_map(feature_map, self.config.scale) if index else feature_map
            )
        logits = self.classifier(feature_map)
        return (
            upsample_feature_map(logits, self.config.scale)
            if self.config.upsample_logits
            else logits
        )


class UpDecoder(Decoder):
    """The Naive and PUP decoders, which apply an `UpHead` to one encoder layer."""

    def __init__(self, config: UpConfig, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        depth, in_width = len(widths), widths[0]
        self.layer = depth - 1 if config.layer is None else config.layer
        _require_layers([self.layer], depth)
        self.auxiliary_layers = _scale_layer_indices(AUXILIARY_LAYERS, depth)
        self.head = UpHead(config, in_width, class_count)

    def forward(self, layers: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        return self.head(layers[self.layer]), [layers[index] for index in self.auxiliary_layers]

    def make_auxiliary_heads(self) -> list[nn.Module]:
        main_config = self.head.config
        overrides = {"convs": min(2, main_config.convs), "scale": 4, "upsample_logits": False}
        (in_width,) = self.head.norm.normalized_shape
        class_count = self.head.classifier.out_features
        return [
            UpHead(main_config.model_copy(update=overrides), in_width, class_count)
            for _ in AUXILIARY_LAYERS
        ]


class MLADecoder(Decoder):
    """Multi-level feature aggregation: decodes the cumulative sums of four encoder layers."""

    def __init__(self, config: MLAConfig, widths: Sequence[int], class_count: int) -> None:
        super().__init__()
        depth, in_width = len(widths), widths[0]
        self.layers = config.layers or _scale_layer_indices(MLA_LAYERS, depth)
        _require_layers(self.layers, depth)
        self.scale, self.width = config.scale, config.head_width
        width, stream_width = config.head_width, config.stream_width
        self.norms = nn.ModuleList(build_layer_norm(in_width) for _ in self.layers)
        self.projections = nn.ModuleList(ConvNormRelu(in_width, width, 1) for _ in self.layers)
        # `mixers` and `streams` follow the cumulative sum, which starts at the deepest layer.
        self.mixers = nn.ModuleList(ConvNormRelu(width, width, 3) for _ in self.layers)
        self.streams = nn.ModuleList(
            nn.Sequential(
                ConvNormRelu(width, stream_width, 3), ConvNormRelu(stream_width, stream_width, 3)
            )
            for _ in self.layers
        )
        self.classifier = nn.Linear(len(self.layers) * stream_width, class_count)

    def forward(self, layers: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        projected = [
            project(norm(layers[index]))
            for index, norm, project in zip(self.layers, self.norms, self.projections, strict=True)
        ]
        sums = accumulate(reversed(projected))
        mixed = [mix(feature_map) for mix, feature_map in zip(self.mixers, sums, strict=True)]
        streams = [
            stream(feature_map) for stream, feature_map in zip(self.streams, mixed, strict=True)
        ]
        return upsample_feature_map(self.classifier(torch.cat(streams, -1)), self.scale), mixed

    def make_auxiliary_heads(self) -> list[nn.Module]:
        return [nn.Linear(self.width, self.classifier.out_features) for _ in self.layers]
