"""The integers that a tensor is rounded to. The graph and its simulation both use these."""

from typing import NamedTuple

import torch
from torch import Tensor

ACTIVATION_LEVELS = 127
# x86 CPUs without VNNI add pairs of products in 16 bits, which full 8-bit weights overflow.
WEIGHT_LEVELS = 63
SMALLEST_SCALE = 2.0**-14  # FP16's smallest normal number; a kernel may flush smaller ones to 0


class QuantizationParameters(NamedTuple):
    """Of one layer."""

    amax: float  # the largest input magnitude that it keeps
    bias_correction: list[float] | None = None


def activation_scale(top: float) -> Tensor:
    return _scales(torch.tensor(top), ACTIVATION_LEVELS)


def weight_scales(weight: Tensor, axis: int = 0) -> Tensor:
    """One for each output channel, which are along `axis`."""
    others = [index for index in range(weight.ndim) if index != axis]
    return _scales(weight.detach().abs().amax(others, keepdim=True), WEIGHT_LEVELS)


def _scales(magnitudes: Tensor, levels: int) -> Tensor:
    # Rounded to FP16 now, so that the integers match the scales that the file will hold.
    return (magnitudes / levels).clamp(SMALLEST_SCALE, 65504).half().float()


def fake_quantize_activation(values: Tensor, top: float) -> Tensor:
    """Gradients pass as if there were no rounding, and stop where values are clipped."""
    return torch.fake_quantize_per_tensor_affine(
        values, activation_scale(top).item(), 0, -ACTIVATION_LEVELS - 1, ACTIVATION_LEVELS
    )


def weight_integers(weight: Tensor, scales: Tensor) -> Tensor:
    return (weight.detach() / scales).round().clamp(-WEIGHT_LEVELS, WEIGHT_LEVELS)


def fake_quantize_weight(weight: Tensor) -> Tensor:
    scales = weight_scales(weight)
    return weight + (weight_integers(weight, scales) * scales - weight.detach())
