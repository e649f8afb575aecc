"""Predicting masks in PyTorch, with the same preprocessing and postprocessing as the runtime."""

from functools import partial

import torch

from edgeseg.imaging.preprocess import Image, Mask, get_size, preprocess_frame
from edgeseg.imaging.tiler import Tiler
from edgeseg.imaging.windows import FrameFit, Windows
from edgeseg.models.network import Network
from edgeseg.runtime.postprocess import compute_mask
from edgeseg.runtime.upsample import Float32Array


@torch.no_grad()
def predict_logits(network: Network, frame: Image) -> Float32Array:
    """Return the float32 logits, (classes, h, w), of a frame that is resized to the input size.

    Args:
        network: a network in evaluation mode.
        frame: uint8 BGR, (height, width, 3), of any size.
    """
    image = torch.from_numpy(preprocess_frame(frame, network.metadata.size))
    return network(image[None].to(network.device))[0].cpu().numpy()


class Predictor:
    """A `MaskPredictor` that runs a network in PyTorch.

    Args:
        network: a network in evaluation mode.
        windows: the sliding windows to use. With None, every frame is stretched to the input size.
    """

    def __init__(self, network: Network, windows: Windows | FrameFit | None = None) -> None:
        size = network.metadata.size
        self._fit = windows if isinstance(windows, FrameFit) else FrameFit(size, windows)
        self._infer = partial(predict_logits, network)
        self._tiler = Tiler(self._infer, self._fit)

    def predict_mask(self, frame: Image) -> Mask:
        """Return the class indices, (height, width), of a uint8 BGR frame."""
        extent = self._fit.get_extent(size := get_size(frame))
        return compute_mask(self._tiler(frame, extent) if extent else self._infer(frame), size)
