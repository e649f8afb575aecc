"""BatchNorm over the crops of all processes. `torch.nn.SyncBatchNorm` runs only on GPUs."""

from typing import Any

import torch
from torch import Tensor, nn

from edgeseg.distributed import DistributedContext
from edgeseg.models.layers import BatchNorm
from edgeseg.models.module_transforms import replace_modules


class _AllReduceMean(torch.autograd.Function):
    """The differentiable mean of a tensor over all processes.

    PyTorch 2.13 deprecates `torch.distributed.nn.functional.all_reduce` with a warning, and the
    replacement that it names, `torch.distributed._functional_collectives`, is private.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, context: DistributedContext) -> Tensor:
        ctx.context = context
        return context.all_reduce_sum(values) / context.world_size

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.context.all_reduce_sum(gradients[0].contiguous()) / ctx.context.world_size, None


class SyncBatchNorm(BatchNorm):
    """BatchNorm with statistics from all processes, whose inputs must have the same shape.

    Args:
        source: the layer whose weights and statistics are copied.
        context: the process group.
    """

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, source: BatchNorm, context: DistributedContext) -> None:
        super().__init__(source.num_features, source.eps, device=source.weight.device)
        self.load_state_dict(source.state_dict())
        self.requires_grad_(source.weight.requires_grad)
        self.context = context

    def forward(self, feature_map: Tensor) -> Tensor:
        if not self.training:
            return super().forward(feature_map)
        # The variance is computed as a difference of squares, which needs double precision.
        variance, mean = (
            statistic.double()
            for statistic in torch.var_mean(feature_map.float(), (0, 1, 2), correction=0)
        )
        mean, mean_square = _AllReduceMean.apply(
            torch.stack([mean, variance + mean**2]), self.context
        )
        mean, variance = mean.float(), (mean_square - mean**2).clamp(min=0).float()
        pixel_count = feature_map[..., 0].numel() * self.context.world_size
        self.running_mean.lerp_(mean.detach(), self.momentum)
        self.running_var.lerp_(variance.detach() * pixel_count / (pixel_count - 1), self.momentum)
        scale = self.weight * (variance + self.eps).rsqrt()
        return torch.addcmul(self.bias - mean * scale, feature_map, scale).to(feature_map.dtype)


def convert_to_sync_batch_norm(model: nn.Module, context: DistributedContext) -> None:
    """Replace each BatchNorm layer by `SyncBatchNorm`, in place.

    Args:
        model: the model to convert.
        context: the process group.
    """
    replace_modules(model, BatchNorm, lambda source: SyncBatchNorm(source, context))
