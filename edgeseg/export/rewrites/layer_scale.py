"""Fold DINOv2's layer scales into the projections before them.

Before: each residual branch ends in a projection and a scale for each channel.
After: it ends in the projection.
"""

from torch import nn

from edgeseg.models.encoders.vit import Block, LayerScale
from edgeseg.models.module_transforms import build_linear


def fold_layer_scales(network: nn.Module) -> None:
    for block in list(network.modules()):
        if isinstance(block, Block) and isinstance(block.ffn_scale, LayerScale):
            assert isinstance(block.attention_scale, LayerScale)
            block.attention.output = _scaled(block.attention.output, block.attention_scale)
            block.ffn.reduce = _scaled(block.ffn.reduce, block.ffn_scale)
            block.attention_scale = block.ffn_scale = nn.Identity()


def _scaled(linear: nn.Linear, scale: LayerScale) -> nn.Linear:
    return build_linear(linear.weight * scale.weight[:, None], linear.bias * scale.weight)
