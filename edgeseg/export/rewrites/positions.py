"""Resize a ViT's position embeddings once.

Before: they are interpolated to the grid of every input.
After: they are constants for the network's size, which is then the only one that it takes.
"""

from torch import Tensor, nn

from edgeseg.models.encoders.vit import PositionEmbedding, to_tokens
from edgeseg.models.module_transforms import replace_modules
from edgeseg.models.network import Network


class FixedPositions(nn.Module):
    positions: Tensor
    class_token: Tensor | None

    def __init__(self, source: PositionEmbedding, grid: list[int]) -> None:
        super().__init__()
        positions, class_token = source.interpolate_to_grid(grid)
        self.register_buffer("positions", positions.contiguous())
        self.register_buffer("class_token", class_token)

    def forward(self, patches: Tensor) -> Tensor:
        return to_tokens(patches, self.positions, self.class_token)


def fix_positions(network: Network) -> None:
    grid = [side // network.config.size_divisor for side in reversed(network.metadata.size)]
    replace_modules(network, PositionEmbedding, lambda source: FixedPositions(source, grid))
