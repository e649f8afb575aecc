"""Replacing a network's layers and weights without modifying the original's tensors.

With gradients enabled, new weights stay differentiable functions of the old ones.
Quantization-aware training relies on this to backpropagate through the rewrites that export
applies.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Layer = TypeVar("Layer", bound=nn.Module)


def shallow_copy(module: Layer) -> Layer:
    """Return a copy of `module` that shares its tensors. Change them only with `set_weights`."""
    duplicate = copy.copy(module)
    for name, value in vars(module).items():
        if isinstance(value, dict | set):  # The registries of parameters, children and hooks.
            vars(duplicate)[name] = copy.copy(value)
    for name, child in module._modules.items():
        duplicate._modules[name] = None if child is None else shallow_copy(child)
    return duplicate


def set_weights(layer: nn.Module, **weights: Tensor | None) -> None:
    """Replace parameters of a layer, without writing to the old tensors.

    Args:
        layer: the layer to change.
        weights: the new tensors by parameter name. None removes a parameter, such as a bias.
    """
    parameters: dict[str, Any] = layer._parameters
    for name, weight in weights.items():
        if weight is None or (weight.requires_grad and torch.is_grad_enabled()):
            parameters[name] = weight
        else:
            parameters[name] = nn.Parameter(weight.contiguous(), requires_grad=False)


def replace_modules(
    root: nn.Module, layer_type: type[Layer], convert: Callable[[Layer], nn.Module]
) -> None:
    """Replace each submodule of one type, in place.

    Args:
        root: the module to search.
        layer_type: the type to replace, including its subclasses.
        convert: returns the replacement of a submodule.
    """
    for name, module in list(root.named_modules()):
        if isinstance(module, layer_type):
            root.set_submodule(name, convert(module))


def build_linear(weight: Tensor, bias: Tensor | None) -> nn.Linear:
    """Return a linear layer with the given parameters.

    Args:
        weight: (output channels, input channels).
        bias: (output channels,), or None for no bias.
    """
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    set_weights(layer, weight=weight, bias=bias)
    return layer
