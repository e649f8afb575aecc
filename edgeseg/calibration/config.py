"""Creating a network's QuantizationConfig, and applying a stored one."""

from edgeseg.calibration.calibrate import get_layer_parameters
from edgeseg.calibration.quantizers import QuantizationParameters
from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import Calibration, QuantizationConfig
from edgeseg.models.checkpoint import compute_weights_digest
from edgeseg.models.network import Network


def create_quantization_config(network: Network, calibration: Calibration) -> QuantizationConfig:
    """Return a configuration for `network` with every layer of `calibration` in INT8."""
    digest = compute_weights_digest(network)
    return QuantizationConfig(digest, str(network.metadata.size), calibration)


def require_matching_config(
    config: QuantizationConfig | None, network: Network, source_name: object
) -> QuantizationConfig:
    """Return `config` if it was made for `network`'s weights. Errors name `source_name`."""
    if config is None:
        raise EdgesegError(f"{source_name} has no activation ranges. Give --calib with frames.")
    if config.weights_digest != compute_weights_digest(network):
        raise EdgesegError(
            f"The INT8 ranges in {source_name} were measured on other weights. Give --calib with "
            "frames, to measure new ones."
        )
    return config


def get_int8_parameters(config: QuantizationConfig) -> dict[str, QuantizationParameters]:
    """Return the quantization parameters of each layer that `config` keeps in INT8."""
    return get_layer_parameters(config.calibration, config.fp16_layers)
