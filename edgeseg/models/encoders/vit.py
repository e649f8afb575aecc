"""The Vision Transformer (Dosovitskiy et al., arXiv 2010.11929), which is also DINOv2.

Between blocks, the tokens are a feature map with one row: (batch, 1, tokens, width).
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.models.dimensions import Count, Epsilon, Width
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.layers import (
    EPSILON,
    Attention,
    Conv,
    DropPath,
    build_layer_norm,
    compute_drop_path_rates,
    to_channels_first,
    to_channels_last,
)
from edgeseg.settings import UnitFraction


class ViTConfig(EncoderConfig):
    """The settings of `ViT`."""

    kind: Literal["vit"] = "vit"
    width: Width
    depth: Count
    heads: Count
    ffn_width: Width
    patch: Count = 16
    grid: tuple[Count, Count] = (32, 32)  # rows and columns of the stored position embeddings
    position_mode: Literal["bilinear", "bicubic"] = "bilinear"
    class_token: bool = True
    patch_bias: bool = False
    layer_scale: bool = False
    final_norm: bool = False
    epsilon: Epsilon = EPSILON
    drop_path: UnitFraction = 0.0

    @property
    def feature_widths(self) -> tuple[int, ...]:
        return (self.width,) * self.depth

    @property
    def feature_strides(self) -> tuple[int, ...]:
        return (self.patch,) * self.depth

    def build_encoder(self) -> nn.Module:
        return ViT(self)


class PositionEmbedding(nn.Module):
    """Adds learned position embeddings to a map of patches, and flattens it to tokens."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.grid, self.mode = config.grid, config.position_mode
        # As in other libraries, entry 0 belongs to the class token even if there is none.
        token_count = 1 + config.grid[0] * config.grid[1]
        self.table = nn.Parameter(0.02 * torch.randn(1, token_count, config.width))
        self.class_token = (
            nn.Parameter(torch.zeros(1, 1, config.width)) if config.class_token else None
        )

    def interpolate_to_grid(self, grid: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """Return the embeddings for a `grid` of (rows, columns) patches.

        Returns:
            The patch embeddings, (1, rows, columns, width), and the class token with its own
            embedding added, (1, 1, 1, width), or None if there is no class token.
        """
        stored = to_channels_first(self.table[:, 1:].unflatten(1, self.grid))
        positions = to_channels_last(functional.interpolate(stored, tuple(grid), mode=self.mode))
        if self.class_token is None:
            return positions, None
        return positions, (self.class_token + self.table[:, :1])[None]

    def forward(self, patches: Tensor) -> Tensor:
        return to_tokens(patches, *self.interpolate_to_grid(patches.shape[1:3]))


def to_tokens(patches: Tensor, positions: Tensor, class_token: Tensor | None) -> Tensor:
    """Add position embeddings to patches, and return (batch, 1, tokens, width).

    Args:
        patches: (batch, rows, columns, width).
        positions: (1, rows, columns, width).
        class_token: (1, 1, 1, width), which becomes the first token, or None.
    """
    tokens = (patches + positions).reshape(len(patches), 1, -1, patches.shape[-1])
    if class_token is None:
        return tokens
    return torch.cat([class_token.expand(len(patches), -1, -1, -1), tokens], 2)


class FFN(nn.Module):
    """Two linear layers with GELU between them."""

    def __init__(self, width: int, hidden_width: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, hidden_width)
        self.reduce = nn.Linear(hidden_width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.reduce(functional.gelu(self.expand(tokens)))


class LayerScale(nn.Module):
    """Multiplies each of `width` channels by a learned factor."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return tokens * self.weight


class Block(nn.Module):
    """A pre-norm transformer block with optional LayerScale."""

    def __init__(self, config: ViTConfig, drop_path: float) -> None:
        super().__init__()
        scale = LayerScale if config.layer_scale else nn.Identity
        self.attention_norm = build_layer_norm(config.width, config.epsilon)
        self.attention = Attention(config.width, config.width, config.heads)
        self.attention_scale: nn.Module = scale(config.width)
        self.ffn_norm = build_layer_norm(config.width, config.epsilon)
        self.ffn = FFN(config.width, config.ffn_width)
        self.ffn_scale: nn.Module = scale(config.width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        normalized = self.attention_norm(tokens)
        tokens = tokens + self.drop_path(
            self.attention_scale(self.attention(normalized, normalized))
        )
        return tokens + self.drop_path(self.ffn_scale(self.ffn(self.ffn_norm(tokens))))


class ViT(nn.Module):
    """The Vision Transformer that `config` describes."""

    def __init__(self, config: ViTConfig) -> None:
        super().__init__()
        self.patches = Conv(3, config.width, config.patch, config.patch, bias=config.patch_bias)
        self.positions: nn.Module = PositionEmbedding(config)
        self.blocks = nn.ModuleList(
            Block(config, rate) for rate in compute_drop_path_rates(config.drop_path, config.depth)
        )
        self.norm = (
            build_layer_norm(config.width, config.epsilon) if config.final_norm else nn.Identity()
        )
        self.first_patch_index = int(config.class_token)

    def forward(self, feature_map: Tensor) -> list[Tensor]:
        """Map normalized images to every layer's output, as (batch, rows, columns, width)."""
        patches = self.patches(feature_map)
        outputs = [self.positions(patches)]
        for block in self.blocks:
            outputs.append(block(outputs[-1]))
        outputs[-1] = self.norm(outputs[-1])
        return [
            tokens[:, :, self.first_patch_index :].reshape(patches.shape) for tokens in outputs[1:]
        ]
