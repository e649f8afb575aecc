"""INT8 in PyTorch, rounded exactly where and as the exported graph rounds."""

from collections.abc import Mapping
from functools import partial

from torch import Tensor, nn

from edgeseg.calibration.quantizers import (
    QuantizationParameters,
    fake_quantize_activation,
    fake_quantize_weight,
)
from edgeseg.calibration.smoothing import Exponents, smooth
from edgeseg.models.module_transforms import set_weights, shallow_copy
from edgeseg.models.network import Network


def build_fake_quantized_network(
    rewritten: Network, smoothing: Exponents, rounding: Mapping[str, QuantizationParameters]
) -> Network:
    """A smoothed copy, in which the layers named in `rounding` round their inputs and weights."""
    smooth(network := shallow_copy(rewritten), smoothing)
    for name, (top, correction) in rounding.items():
        layer = network.get_submodule(name)
        assert isinstance(layer, nn.Linear | nn.Conv2d)
        set_weights(layer, weight=fake_quantize_weight(layer.weight))
        if correction:
            shift = layer.weight.new_tensor(correction)
            set_weights(layer, bias=shift if layer.bias is None else layer.bias + shift)
        layer.register_forward_pre_hook(partial(_round_input, top))
    return network


def _round_input(top: float, _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    return fake_quantize_activation(inputs[0], top)
