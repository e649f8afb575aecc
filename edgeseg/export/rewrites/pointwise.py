"""Write the linear layers that sit among convolutions as 1x1 convolutions.

Before: feed-forward layers and the head alternate between MatMul and Conv or Resize, with a change
of layout at each step, on the widest tensors in the network.
After: only attention's projections, and a ViT's feed-forward layers, are linear layers.
"""

from torch import nn

from edgeseg.export.rewrites.attention import StaticAttention
from edgeseg.models.encoders.vit import FFN
from edgeseg.models.layers import Attention, Conv
from edgeseg.models.module_transforms import set_weights


def make_linear_layers_pointwise(network: nn.Module) -> None:
    for parent in list(network.modules()):
        if not isinstance(parent, Attention | StaticAttention | FFN):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    parent.register_module(name, _pointwise(child))


def _pointwise(linear: nn.Linear) -> Conv:
    conv = Conv(linear.in_features, linear.out_features, 1, device="meta")
    set_weights(conv, weight=linear.weight[..., None, None], bias=linear.bias)
    return conv
