"""The decoder of SASFormer (Yoo, Lee and Kim, arXiv 2402.11201)."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.models.decoders.base import Decoder, DecoderConfig
from edgeseg.models.dimensions import STAGE_STRIDES, Count, Width
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import (
    Attention,
    ChannelDropout,
    MixFFN,
    Projection,
    build_layer_norm,
    to_channels_first,
    to_channels_last,
)
from edgeseg.settings import UnitFraction

EXTRACTOR_STRIDE = 64
UPPER_LEVELS = (1, 2, 3)


class SASFormerConfig(DecoderConfig):
    """The settings of `SASFormerDecoder`."""

    kind: Literal["sasformer"] = "sasformer"
    head_width: Width
    attention: Literal["successive", "cross", "self"] = "successive"
    fusion: Literal["product_plus_features", "product", "product_plus_semantics"] = (
        "product_plus_features"
    )
    blocks: Count = 4
    shared_blocks: bool = True
    dropout: UnitFraction = 0.1

    @property
    def size_divisor(self) -> int:
        return EXTRACTOR_STRIDE

    def build_decoder(self, encoder: EncoderConfig, class_count: int) -> Decoder:
        return SASFormerDecoder(self, encoder.feature_widths, encoder.feature_heads, class_count)


class AttentionLayer(nn.Module):
    """A pre-norm transformer layer with cross-attention or self-attention.

    Args:
        width: the channel count of the input and the output.
        context_width: the channel count of the context, or None for self-attention.
        heads: the number of attention heads.
    """

    def __init__(self, width: int, context_width: int | None, heads: int) -> None:
        super().__init__()
        self.query_norm = build_layer_norm(width)
        self.context_norm = build_layer_norm(context_width) if context_width else None
        self.attention = Attention(width, context_width or width, heads)
        self.ffn_norm = build_layer_norm(width)
        self.ffn = MixFFN(width)

    def forward(self, feature_map: Tensor, context: Tensor | None = None) -> Tensor:
        query = self.query_norm(feature_map)
        context = self.context_norm(context) if self.context_norm else query
        feature_map = feature_map + self.attention(query, context)
        return feature_map + self.ffn(self.ffn_norm(feature_map))


class CrossAttentionExtractor(nn.Module):
    """Cross-attention from each of the three coarser levels to the next finer level."""

    def __init__(
        self, config: SASFormerConfig, widths: Sequence[int], heads: Sequence[int]
    ) -> None:
        super().__init__()
        self.blocks, self.is_successive = config.blocks, config.attention == "successive"
        self.layers = nn.ModuleList(
            AttentionLayer(widths[level], widths[level - 1], heads[level])
            for level in UPPER_LEVELS * (1 if config.shared_blocks else config.blocks)
        )

    def forward(self, pooled: Sequence[Tensor]) -> list[Tensor]:
        levels, layers = list(pooled), cycle(self.layers)
        for _ in range(self.blocks):
            contexts = levels if self.is_successive else levels.copy()
            for level in UPPER_LEVELS:
                levels[level] = next(layers)(levels[level], contexts[level - 1])
        return levels[1:]


class SelfAttentionExtractor(nn.Module):
    """Self-attention over the levels, which are concatenated along the channels."""

    def __init__(
        self, config: SASFormerConfig, widths: Sequence[int], heads: Sequence[int]
    ) -> None:
        super().__init__()
        self.blocks, self.widths = config.blocks, list(widths)
        self.layers = nn.ModuleList(
            AttentionLayer(sum(widths), None, sum(heads))
            for _ in range(1 if config.shared_blocks else config.blocks)
        )

    def forward(self, pooled: Sequence[Tensor]) -> list[Tensor]:
        feature_map = torch.cat(list(pooled), -1)
        for layer in islice(cycle(self.layers), self.blocks):
            feature_map = layer(feature_map)
        return list(feature_map.split(self.widths, -1)[1:])


class SemanticCombiner(nn.Module):
    """Multiplies the features of one level by the extractor's output for that level."""

    def __init__(self, width: int, fusion: str) -> None:
        super().__init__()
        self.fusion = fusion
        self.features = Projection([width], width)
        self.semantics = Projection([width], width)

    def forward(self, features: Tensor, semantics: Tensor) -> Tensor:
        grid = features.shape[1:3]
        features, semantics = self.features([features], grid), self.semantics([semantics], grid)
        product = features * semantics
        if self.fusion == "product":
            return product
        return product + (features if self.fusion == "product_plus_features" else semantics)


class SASFormerDecoder(Decoder):
    """Extracts semantics from pooled features, combines them with each level, and fuses levels."""

    def __init__(
        self, config: SASFormerConfig, widths: Sequence[int], heads: Sequence[int], class_count: int
    ) -> None:
        super().__init__()
        extractor_class = (
            SelfAttentionExtractor if config.attention == "self" else CrossAttentionExtractor
        )
        self.extractor = extractor_class(config, widths, heads)
        self.combiners = nn.ModuleList(
            SemanticCombiner(width, config.fusion) for width in widths[1:]
        )
        self.fuse = Projection(widths, config.head_width)
        self.dropout = ChannelDropout(config.dropout)
        self.classifier = nn.Linear(config.head_width, class_count)

    def forward(self, features: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Map four levels of features to logits at stride 4."""
        finest, *upper = features
        pooled = [
            to_channels_last(
                functional.avg_pool2d(to_channels_first(feature_map), EXTRACTOR_STRIDE // stride)
            )
            for feature_map, stride in zip(features, STAGE_STRIDES, strict=True)
        ]
        combined = [
            combiner(feature_map, semantics)
            for combiner, feature_map, semantics in zip(
                self.combiners, upper, self.extractor(pooled), strict=True
            )
        ]
        fused = functional.relu(self.fuse([finest, *combined], finest.shape[1:3]))
        return self.classifier(self.dropout(fused)), []
