"""Small networks, recipes and inputs for tests."""

from dataclasses import replace

import torch

from edgeseg import Recipe, Size
from edgeseg.calibration.calibrate import calibrate_network
from edgeseg.calibration.config import create_quantization_config
from edgeseg.data.labels import camvid
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.export.rewrites import rewrite_network
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.config import ModelConfig
from edgeseg.models.network import Network
from edgeseg.models.presets import get_preset

SHALLOW_SETTINGS = {
    "sasformer": {"depths": (1, 0, 0, 1), "blocks": 1},
    "segformer": {"depths": (1, 0, 0, 1)},
    "setr": {"depth": 1},
}
NARROW_SASFORMER = SHALLOW_SETTINGS["sasformer"] | {"widths": (8, 16, 40, 64), "head_width": 16}


def get_shallow_config(architecture):
    """Return the preset `architecture`, with each of `SHALLOW_SETTINGS` that it has."""
    config = get_preset(architecture)
    fields = {*type(config.encoder).model_fields, *type(config.decoder).model_fields}
    settings = SHALLOW_SETTINGS.get(config.decoder.family.partition("_")[0], {})
    return config.apply_overrides({name: settings[name] for name in settings.keys() & fields})


def build_tiny_network(architecture="sasformer_b0", encoder=None, **settings):
    """Return a shallow network with random parameters and a non-square input.

    Args:
        architecture: the name of a preset.
        encoder: an encoder's configuration, to replace the preset's.
        settings: overrides of the model's settings.
    """
    config = get_shallow_config(architecture)
    config = ModelConfig(encoder=encoder or config.encoder, decoder=config.decoder).apply_overrides(
        settings
    )
    size = config.get_nearest_size(Size(128, 64))
    metadata = ModelBuilder(architecture).build_metadata(camvid.CLASSES, size)
    return randomize_parameters(Network(replace(metadata, config=config.model_dump())))


def make_quick_recipe(**values):
    """Return a recipe for a shallow SASFormer and batches of two, overridden by `values`."""
    return Recipe(**{"batch": 2, "model": SHALLOW_SETTINGS["sasformer"]} | values)


def randomize_parameters(module):
    """Give every weight, bias and statistic a random value, so that a test detects a swap."""
    torch.manual_seed(0)
    for name, tensor in module.state_dict().items():
        if tensor.ndim in (2, 4):
            tensor.normal_(0, tensor[0].numel() ** -0.5)
        elif name.endswith(("running_var", "weight", "lambda1")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, 0.2)
    return module.eval()


def attach_quantization_config(network):
    """Calibrate `network` on export's check scenes, and store a config with all layers in INT8."""
    frames = [SyntheticScene(seed, network.metadata.size).load()[0] for seed in range(4)]
    quantization = create_quantization_config(
        network, calibrate_network(rewrite_network(network), frames, "minmax")
    )
    network.metadata = replace(network.metadata, quantization=quantization)
    return network


def generate_random_images(size, image_count=2):
    """Return seeded uint8 noise, (image_count, height, width, 3), for a (width, height) `size`."""
    shape = (image_count, size[1], size[0], 3)
    return torch.randint(256, shape, generator=torch.manual_seed(0), dtype=torch.uint8)
