"""Fold input normalisation into the first convolution.

Before: the input is reordered to RGB, centred and scaled.
After: it is only centred. The mean cannot be folded too, because padding comes after it.
"""

from torch import Tensor, nn

from edgeseg.models.module_transforms import set_weights
from edgeseg.models.network import Network, Normalize


class Centre(nn.Module):
    mean: Tensor

    def __init__(self, mean: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)

    def forward(self, images: Tensor) -> Tensor:
        return images.float() - self.mean


def fold_normalisation(network: Network) -> None:
    if isinstance(network.normalise, Normalize):
        first = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        set_weights(first, weight=(first.weight / network.normalise.std[:, None, None]).flip(1))
        network.normalise = Centre(network.normalise.mean.flip(0))
