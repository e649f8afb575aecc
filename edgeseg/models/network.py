"""The segmentation network, and the device that it runs on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import Metadata
from edgeseg.models.config import ModelConfig
from edgeseg.models.layers import initialize_linear_layers, to_channels_first

MAX_PARAMETERS = 500_000_000  # in FP32, nearly the 2 GiB that one ONNX file can hold


class Normalize(nn.Module):
    """Converts uint8 BGR images, (batch, height, width, 3), to standardized float32 RGB.

    Args:
        mean: the mean of the red, green and blue channels, on the scale of 0 to 255.
        std: their standard deviation, on the same scale.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        # These are on the CPU even in a meta network, because checkpoints do not store them.
        self.register_buffer("mean", torch.tensor(mean, device="cpu").float(), persistent=False)
        self.register_buffer("std", torch.tensor(std, device="cpu").float(), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images.flip(-1).float() - self.mean) / self.std


class Network(nn.Module):
    """The network that `metadata` describes, with random weights."""

    def __init__(self, metadata: Metadata) -> None:
        super().__init__()
        self.metadata, self.config = metadata, ModelConfig(**metadata.config)
        # Model files store the name of this attribute, so it keeps its spelling.
        self.normalise: nn.Module = Normalize(metadata.mean, metadata.std)
        self.encoder = self.config.encoder.build_encoder()
        self.decoder = self.config.decoder.build_decoder(self.config.encoder, len(metadata.classes))
        initialize_linear_layers(self)

    def forward(self, images: Tensor) -> Tensor:
        """Map uint8 BGR (batch, height, width, 3) to low-resolution (batch, classes, h, w)."""
        logits, _ = self.decoder(self.encoder(self.normalise(images)))
        return to_channels_first(logits)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return next(self.parameters()).device


def build_meta_network(metadata: Metadata) -> Network:
    """Return the network of `metadata` on the meta device, where its weights take no memory."""
    with torch.device("meta"):
        network = Network(metadata)
    if (parameter_count := count_parameters(network)) > MAX_PARAMETERS:
        raise EdgesegError(
            f"This model has {parameter_count:,} parameters, past the limit of {MAX_PARAMETERS:,} "
            "that one ONNX file can hold.",
            "Reduce its widths or depths.",
        )
    return network.eval()


def count_parameters(network: nn.Module) -> int:
    """Return the number of scalar parameters in `network`."""
    return sum(weight.numel() for weight in network.parameters())


def select_device() -> torch.device:
    """Return the current CUDA device if PyTorch finds one, and the CPU otherwise."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:
        # Fails if the GPU's memory is full, or if PyTorch has no kernels for it.
        torch.ones(1, device="cuda")
    except RuntimeError as error:
        error_message = str(error).strip().partition("\n")[0]
        raise EdgesegError(
            f"PyTorch finds a GPU, but cannot use it ({error_message}).",
            "Free the GPU, install a PyTorch that supports it, or set CUDA_VISIBLE_DEVICES=-1 to "
            "use the CPU.",
        ) from error
    return torch.device("cuda")
