"""Layers that the encoders and decoders share.

Every feature map is channels last, (batch, height, width, channels), so that it is also a sequence
of tokens and a 1x1 convolution is a linear layer. A parameter named `width` is a channel count, and
a `grid` is a feature map's (height, width).
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.errors import EdgesegError

EPSILON = 1e-6
# Up to this count, the full matrix of attention scores takes little memory.
MAX_UNFUSED_KEY_COUNT = 256


def to_channels_first(feature_map: Tensor) -> Tensor:
    """Return a view of an NHWC `feature_map` as NCHW."""
    return feature_map.permute(0, 3, 1, 2)


def to_channels_last(feature_map: Tensor) -> Tensor:
    """Return a view of an NCHW `feature_map` as NHWC."""
    return feature_map.permute(0, 2, 3, 1)


def resize_feature_map(feature_map: Tensor, grid: Sequence[int]) -> Tensor:
    """Resize a feature map bilinearly.

    Args:
        feature_map: (batch, height, width, channels).
        grid: the output's (height, width).
    """
    if tuple(feature_map.shape[1:3]) == tuple(grid):
        return feature_map
    return to_channels_last(
        functional.interpolate(to_channels_first(feature_map), tuple(grid), mode="bilinear")
    )


def upsample_feature_map(feature_map: Tensor, factor: int) -> Tensor:
    """Enlarge a feature map bilinearly.

    Args:
        feature_map: (batch, height, width, channels).
        factor: the multiplier of the height and the width.
    """
    return resize_feature_map(feature_map, [side * factor for side in feature_map.shape[1:3]])


def sum_resized(levels: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
    """Resize feature maps bilinearly to one grid, and return their sum.

    Args:
        levels: feature maps, (batch, height, width, channels), with the same channel count.
        grid: the output's (height, width).
    """
    first, *others = (resize_feature_map(feature_map, grid) for feature_map in levels)
    return sum(others, first)


def build_layer_norm(width: int, epsilon: float = EPSILON) -> nn.LayerNorm:
    """Return a LayerNorm over the channels of a feature map.

    Args:
        width: the channel count.
        epsilon: the value that is added to the variance.
    """
    return nn.LayerNorm(width, eps=epsilon)


class Conv(nn.Conv2d):
    """`nn.Conv2d` for channels-last feature maps."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return to_channels_last(super().forward(to_channels_first(feature_map)))


class BatchNorm(nn.BatchNorm2d):
    """`nn.BatchNorm2d` for channels-last feature maps."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return to_channels_last(super().forward(to_channels_first(feature_map)))


class ConvNorm(nn.Module):
    """A convolution with "same" padding, followed by BatchNorm.

    Args:
        in_width: the input's channel count.
        width: the output's channel count.
        kernel: the kernel's side, which is odd.
        stride: the convolution's stride.
    """

    def __init__(self, in_width: int, width: int, kernel: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv(in_width, width, kernel, stride, kernel // 2, bias=False)
        self.norm: nn.Module = BatchNorm(width)

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.norm(self.conv(feature_map))


class ConvNormRelu(ConvNorm):
    """`ConvNorm` followed by ReLU."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return functional.relu(super().forward(feature_map))


class ChannelDropout(nn.Dropout2d):
    """`nn.Dropout2d` for channels-last feature maps."""

    def forward(self, feature_map: Tensor) -> Tensor:
        return to_channels_last(super().forward(to_channels_first(feature_map)))


class DropPath(nn.Module):
    """Stochastic depth: in training, zeroes each sample with the probability `rate`."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def forward(self, feature_map: Tensor) -> Tensor:
        if not self.training or self.rate == 0:
            return feature_map
        return feature_map * functional.dropout(
            feature_map.new_ones(len(feature_map), 1, 1, 1), self.rate
        )


def compute_drop_path_rates(max_rate: float, block_count: int) -> list[float]:
    """Return each block's stochastic depth rate, rising linearly from zero.

    Args:
        max_rate: the rate of the last block.
        block_count: the number of blocks.
    """
    return [max_rate * index / max(1, block_count - 1) for index in range(block_count)]


class Attention(nn.Module):
    """Multi-head attention from the tokens of a feature map to those of a context feature map.

    Args:
        width: the channel count of the queries and the output.
        context_width: the channel count of the context.
        heads: the number of heads, which must divide `width`.
    """

    def __init__(self, width: int, context_width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise EdgesegError(
                f"A width of {width} cannot be split between {heads} heads.",
                "Set heads to a divisor of the width.",
            )
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(context_width, width)
        self.value = nn.Linear(context_width, width)
        self.output = nn.Linear(width, width)

    def forward(self, feature_map: Tensor, context: Tensor) -> Tensor:
        query, key, value = (
            tokens.flatten(1, 2).unflatten(2, (self.heads, -1)).transpose(1, 2)
            for tokens in (self.query(feature_map), self.key(context), self.value(context))
        )
        return self.output(
            _compute_attention(query, key, value).transpose(1, 2).reshape(feature_map.shape)
        )


def _compute_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if not (query.is_cpu and query.dtype == torch.bfloat16):
        return functional.scaled_dot_product_attention(query, key, value)
    # On a CPU, PyTorch's fused BF16 attention takes twice as long as either of these.
    if key.shape[2] <= MAX_UNFUSED_KEY_COUNT:
        return (query @ (key * key.shape[3] ** -0.5).mT).softmax(-1) @ value
    with torch.autocast("cpu", enabled=False):
        return functional.scaled_dot_product_attention(query.float(), key.float(), value.float())


class MixFFN(nn.Module):
    """A feed-forward layer with a depthwise convolution, which encodes the tokens' positions.

    Args:
        width: the channel count of the input and the output.
        expansion: the ratio of the hidden channel count to `width`.
    """

    def __init__(self, width: int, expansion: int = 4) -> None:
        super().__init__()
        hidden_width = width * expansion
        self.expand = nn.Linear(width, hidden_width)
        self.depthwise = Conv(hidden_width, hidden_width, 3, padding=1, groups=hidden_width)
        self.reduce = nn.Linear(hidden_width, width)

    def forward(self, feature_map: Tensor) -> Tensor:
        return self.reduce(functional.gelu(self.depthwise(self.expand(feature_map))))


class Projection(nn.Module):
    """Resizes feature maps to one grid, concatenates them, and applies a 1x1 Conv and BatchNorm.

    Args:
        widths: the channel count of each input.
        out_width: the output's channel count.
    """

    def __init__(self, widths: Sequence[int], out_width: int) -> None:
        super().__init__()
        self.widths = list(widths)
        self.linear = nn.Linear(sum(widths), out_width, bias=False)
        self.norm: nn.Module = BatchNorm(out_width)

    def forward(self, levels: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
        if not self.training:
            return self.norm(
                self.linear(
                    torch.cat([resize_feature_map(feature_map, grid) for feature_map in levels], -1)
                )
            )
        # A projection commutes with resizing, and is cheaper on the smaller grids.
        weights = self.linear.weight.split(self.widths, 1)
        return self.norm(sum_resized(list(map(functional.linear, levels, weights)), grid))


def initialize_linear_layers(root: nn.Module) -> None:
    """Give each linear layer in `root` normal weights with a deviation of 0.02, and zero bias."""
    for module in root.modules():
        if isinstance(module, nn.Linear) and not module.weight.is_meta:
            nn.init.normal_(module.weight, std=0.02)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
