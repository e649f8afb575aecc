"""Fold each BatchNorm into the projection or convolution before it.

Before: a layer, then BatchNorm on its running statistics.
After: the layer with a bias, and no BatchNorm in the network.
"""

from torch import nn

from edgeseg.models.layers import BatchNorm, ConvNorm, Projection
from edgeseg.models.module_transforms import set_weights


def fold_batch_norms(network: nn.Module) -> None:
    for module in list(network.modules()):
        if isinstance(module, Projection | ConvNorm) and isinstance(norm := module.norm, BatchNorm):
            layer = module.linear if isinstance(module, Projection) else module.conv
            assert norm.running_mean is not None and norm.running_var is not None
            scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
            shift = -norm.running_mean if layer.bias is None else layer.bias - norm.running_mean
            weight = layer.weight * scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
            set_weights(layer, weight=weight, bias=shift * scale + norm.bias)
            module.norm = nn.Identity()
