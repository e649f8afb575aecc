"""Project each level at its own resolution, then resize.

Before: levels are upsampled, concatenated and projected.
After: each is projected, upsampled and added. Bilinear weights sum to one, so a 1x1 convolution
and its bias commute with resizing.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from edgeseg.models.layers import Projection, sum_resized
from edgeseg.models.module_transforms import build_linear, replace_modules


class SplitProjection(nn.Module):
    def __init__(self, source: Projection) -> None:
        super().__init__()
        *finer, coarsest = source.linear.weight.split(source.widths, 1)
        self.parts = nn.ModuleList(build_linear(weight, None) for weight in finer)
        self.parts.append(build_linear(coarsest, source.linear.bias))
        self.norm = source.norm

    def forward(self, levels: Sequence[Tensor], grid: Sequence[int]) -> Tensor:
        projected = [part(maps) for part, maps in zip(self.parts, levels, strict=True)]
        return self.norm(sum_resized(projected, grid))


def project_before_resizing(network: nn.Module) -> None:
    replace_modules(network, Projection, SplitProjection)
