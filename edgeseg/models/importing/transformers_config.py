"""Converting the JSON configuration files of transformers to edgeseg's settings."""

from typing import Any

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import Metadata
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.resnet import ResNetConfig
from edgeseg.models.encoders.vit import ViTConfig

Json = dict[str, Any]

MODEL_TYPES = ("segformer", "pvt_v2", "resnet", "vit", "dinov2")
SEGFORMER_EPSILON = 1e-5  # transformers uses PyTorch's default, and ignores `layer_norm_eps`.
# Settings that change the output, with the only supported value of each.
REQUIRED_VALUES: Json = {
    "num_channels": 3,
    "patch_sizes": [7, 3, 3, 3],
    "strides": [4, 2, 2, 2],
    "qkv_bias": True,
    "linear_attention": False,
    "use_swiglu_ffn": False,
    "downsample_in_first_stage": False,
    "downsample_in_bottleneck": False,
}


def read_encoder_config(config: Json, source_name: str) -> EncoderConfig:
    """Return the configuration of a model's encoder.

    Args:
        config: the content of config.json.
        source_name: the model's name, for error messages.
    """
    model_type = config.get("model_type")
    if model_type not in MODEL_TYPES:
        raise EdgesegError(
            f"{source_name} is of the type {model_type!r}.",
            f"Use one of: {', '.join(MODEL_TYPES)}.",
        )
    activation = "relu" if model_type == "resnet" else "gelu"
    for name, value in (REQUIRED_VALUES | {"hidden_act": activation}).items():
        if config.get(name, value) != value:
            raise EdgesegError(f"{source_name} has {name} = {config[name]}; edgeseg needs {value}.")
    if model_type == "resnet":
        return ResNetConfig(
            widths=config["hidden_sizes"],
            depths=config["depths"],
            stem_width=config["embedding_size"],
            bottleneck=config["layer_type"] == "bottleneck",
        )
    if model_type in ("segformer", "pvt_v2"):
        return MiTConfig(
            widths=config["hidden_sizes"],
            depths=config["depths"],
            heads=config["num_attention_heads"],
            reductions=config["sr_ratios"],
            expansions=config["mlp_ratios"],
            epsilon=SEGFORMER_EPSILON if model_type == "segformer" else config["layer_norm_eps"],
        )
    width, patch, side = config["hidden_size"], config["patch_size"], config["image_size"]
    rows, columns = (side, side) if isinstance(side, int) else side
    return ViTConfig(
        width=width,
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        ffn_width=config["intermediate_size"]
        if model_type == "vit"
        else width * config["mlp_ratio"],
        patch=patch,
        grid=(rows // patch, columns // patch),
        position_mode="bicubic",
        patch_bias=True,
        layer_scale=model_type == "dinov2",
        final_norm=True,
        epsilon=config["layer_norm_eps"],
    )


def read_normalization(processor: Json, model_type: str) -> dict[str, tuple[float, ...]]:
    """Return the metadata's `mean` and `std`, in RGB order on the scale of 0 to 255.

    Args:
        processor: the image processor's configuration, or an empty dictionary.
        model_type: the `model_type` in config.json, which selects the defaults.
    """
    scale = processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    fields = {}
    for name, imagenet, neutral in (("mean", Metadata.mean, 0), ("std", Metadata.std, 1)):
        default = 0.5 if model_type == "vit" else [value / 255 for value in imagenet]
        values = processor.get(f"image_{name}") or default
        if not processor.get("do_normalize", True):
            values = neutral
        red, green, blue = values if isinstance(values, list) else [values] * 3
        fields[name] = tuple(round(value / scale, 6) for value in (red, green, blue))
    return fields


def read_input_size(processor: Json, default: Size) -> Size:
    """Return the input size of a model.

    Args:
        processor: the image processor's configuration, or an empty dictionary.
        default: the size to return if `processor` has none.
    """
    match processor.get("size"):
        case {"width": int(width), "height": int(height)} | [int(height), int(width)]:
            return Size(width, height)
        case int(side) | {"shortest_edge": int(side)}:
            return Size(side, side)
    return default
