"""The optimizers, and the learning rate and weight decay of each parameter."""

import re
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from edgeseg.training.recipe import Recipe

MOMENTUM = 0.95
# "guessers" is the stored name of the student's projection heads.
OUTPUT_LAYER_PATTERN = r"classifier|guessers|auxiliary\.\d+\.weight"


class Muon(torch.optim.Optimizer):
    """Nesterov momentum with orthogonalized updates (Jordan et al., 2024).

    `torch.optim.Muon` rejects convolutions, and always computes in BF16, which most CPUs emulate.

    Args:
        groups: parameter groups, each with "params", "lr" and "weight_decay".
        dtype: the type that updates are orthogonalized in.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:  # Blocks after the last decoded one get none.
                    by_shape[weight.shape].append(weight)
            for weights in by_shape.values():
                self._update_weights(weights, group["lr"], group["weight_decay"])

    def _update_weights(
        self, weights: list[Tensor], learning_rate: float, weight_decay: float
    ) -> None:
        """Update weights of one shape as a batch, since each is too small to saturate a device."""
        updates = _orthogonalize(torch.stack(list(map(self._compute_direction, weights))))
        # Scaled to the size of an AdamW update, so that one learning rate serves both.
        step_size = learning_rate * 0.2 * max(updates.shape[1:]) ** 0.5
        for weight, update in zip(weights, updates, strict=True):
            weight.mul_(1 - learning_rate * weight_decay).add_(
                update.reshape(weight.shape), alpha=-step_size
            )

    def _compute_direction(self, weight: Any) -> Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        state["momentum"].lerp_(weight.grad, 1 - MOMENTUM)
        direction = weight.grad.lerp(state["momentum"], MOMENTUM).flatten(1)
        return (direction / (direction.norm() + 1e-12)).to(self._dtype)


def _orthogonalize(matrices: Tensor) -> Tensor:
    """Push singular values of at most 1 towards 1, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalize(matrices.mT.contiguous()).mT
    for _ in range(5):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=3.4445)
    return matrices


def build_optimizers(
    model: nn.Module, recipe: Recipe, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """Return the optimizers of a run. Each parameter group holds its peak rate as "peak".

    Args:
        model: the model, whose trainable parameters are divided between the optimizers.
        recipe: the optimizer's name, learning rates and weight decay.
        dtype: the type that the run computes in.
    """
    weights: dict[tuple[bool, bool, bool], list[Tensor]] = defaultdict(list)
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            continue
        is_matrix = weight.ndim in (2, 4)  # Not norms, biases or position embeddings.
        is_hidden = is_matrix and weight.shape[1] > 3 and not re.search(OUTPUT_LAYER_PATTERN, name)
        uses_muon = recipe.optimiser == "muon" and is_hidden
        has_decay = uses_muon if recipe.optimiser == "muon" else is_matrix
        weights[uses_muon, has_decay, "encoder" in name.split(".")].append(weight)

    groups: dict[bool, list[dict[str, Any]]] = {False: [], True: []}
    for (uses_muon, has_decay, is_encoder), members in weights.items():
        peak_rate = recipe.learning_rate * (1 if is_encoder else recipe.decoder_factor)
        weight_decay = recipe.weight_decay if has_decay else 0
        groups[uses_muon].append(
            {"params": members, "peak": peak_rate, "weight_decay": weight_decay}
        )
    if recipe.optimiser == "sgd":
        return [torch.optim.SGD(groups[False], momentum=0.9)]
    if recipe.optimiser == "adamw":
        return [torch.optim.AdamW(groups[False], fused=True)]
    muon = Muon(groups[True], dtype if dtype == torch.bfloat16 else torch.float32)
    return [muon, torch.optim.AdamW(groups[False], betas=(0.9, 0.99), fused=True)]


def step_optimizers(optimizers: list[torch.optim.Optimizer], rate_factor: float) -> None:
    """Set the learning rates, and update the weights.

    Args:
        optimizers: the result of `build_optimizers`.
        rate_factor: the fraction of each group's peak rate to use.
    """
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * rate_factor
        optimizer.step()
