"""Write attention in the form that TensorRT 10.3 fuses.

Before: three projections and `scaled_dot_product_attention`.
After: MatMul, Softmax, MatMul on (batch, heads, tokens, width) with nothing in between. The scale
is in the query's weights, and one projection gives keys and values. With one head, the output
projection is in the values' weights.
"""

import torch
from torch import Tensor, nn

from edgeseg.models.layers import Attention
from edgeseg.models.module_transforms import build_linear, replace_modules


class StaticAttention(nn.Module):
    def __init__(self, source: Attention) -> None:
        super().__init__()
        self.heads = source.heads
        scale = (source.query.out_features // source.heads) ** -0.5
        self.query = build_linear(source.query.weight * scale, source.query.bias * scale)
        self.output: nn.Module = source.output
        value = source.value
        if source.heads == 1:
            # Attention is a weighted mean, so the output projection can act on the few values
            # instead of the many queries.
            value = build_linear(source.output.weight @ value.weight, source.output(value.bias))
            self.output = nn.Identity()
        self.key_value = build_linear(
            torch.cat([source.key.weight, value.weight]), torch.cat([source.key.bias, value.bias])
        )

    def forward(self, maps: Tensor, context: Tensor) -> Tensor:
        by_head = (len(maps), -1, self.heads, maps.shape[-1] // self.heads)
        query = self.query(maps).reshape(by_head).permute(0, 2, 1, 3)
        key, value = (half.reshape(by_head) for half in self.key_value(context).chunk(2, -1))
        mixed = (query @ key.permute(0, 2, 3, 1)).softmax(-1) @ value.permute(0, 2, 1, 3)
        return self.output(mixed.permute(0, 2, 1, 3).reshape(maps.shape))


def make_attention_static(network: nn.Module) -> None:
    replace_modules(network, Attention, StaticAttention)
