"""Fold each LayerNorm's scale and shift into the layers that read it.

Before: a LayerNorm scales and shifts each channel, which on a CPU is a pass of its own.
After: its scale is one and its shift is zero, unless a reader pads its input or has no weights.
"""

import torch
from torch import nn

from edgeseg.calibration.smoothing import find_norm_groups
from edgeseg.models.module_transforms import set_weights


def fold_layer_norms(network: nn.Module) -> None:
    for name, reader_names in find_norm_groups(network).items():
        norm, readers = network.get_submodule(name), map(network.get_submodule, reader_names)
        layers = [each for each in readers if isinstance(each, nn.Linear | nn.Conv2d)]
        if any(isinstance(layer, nn.Conv2d) and any(layer.padding) for layer in layers):
            continue
        assert isinstance(norm, nn.LayerNorm)
        for layer in layers:
            along_inputs = (-1, *[1] * (layer.weight.ndim - 2))
            shift = (layer.weight * norm.bias.reshape(along_inputs)).flatten(1).sum(1)
            bias = shift if layer.bias is None else layer.bias + shift
            set_weights(layer, weight=layer.weight * norm.weight.reshape(along_inputs), bias=bias)
        set_weights(norm, weight=torch.ones_like(norm.weight), bias=torch.zeros_like(norm.bias))
