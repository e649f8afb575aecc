"""The named architectures."""

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.models.config import ModelConfig
from edgeseg.models.decoders.base import DecoderConfig
from edgeseg.models.decoders.sasformer import SASFormerConfig
from edgeseg.models.decoders.segformer import SegFormerConfig
from edgeseg.models.decoders.setr import MLAConfig, UpConfig
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.vit import ViTConfig

PAPER_SIZE = Size(512, 512)
PAPER_CLASSES = 150

_WIDE_MIT_WIDTHS = (64, 128, 320, 512)
# Each entry is the encoder, SASFormer's head width and SegFormer's head width.
_MIT_VARIANTS = {
    "b0": (MiTConfig(widths=(32, 64, 160, 256), depths=(2, 2, 2, 2)), 128, 256),
    "b1": (MiTConfig(widths=_WIDE_MIT_WIDTHS, depths=(2, 2, 2, 2)), 256, 256),
    "b2": (MiTConfig(widths=_WIDE_MIT_WIDTHS, depths=(3, 4, 6, 3)), 768, 768),
    "b3": (MiTConfig(widths=_WIDE_MIT_WIDTHS, depths=(3, 4, 18, 3)), 768, 768),
    "b4": (MiTConfig(widths=_WIDE_MIT_WIDTHS, depths=(3, 8, 27, 3)), 768, 768),
    "b5": (MiTConfig(widths=_WIDE_MIT_WIDTHS, depths=(3, 6, 40, 3)), 768, 768),
}
# Each entry is the encoder's width, the encoder's depth and the head width.
_VIT_VARIANTS = {"s": (384, 12, 128), "b": (768, 12, 256), "l": (1024, 24, 256)}


def _make_setr_config(variant: str, width: int, depth: int, head_width: int) -> ModelConfig:
    decoders: dict[str, DecoderConfig] = {
        "naive": UpConfig(head_width=head_width, convs=1, kernel=1, scale=4, upsample_logits=True),
        "pup": UpConfig(head_width=head_width, convs=4, kernel=3, scale=2, upsample_logits=False),
        "mla": MLAConfig(head_width=head_width, stream_width=head_width // 2),
    }
    encoder = ViTConfig(
        width=width,
        depth=depth,
        heads=width // 64,
        ffn_width=4 * width,
        class_token=variant != "mla",
    )
    return ModelConfig(encoder=encoder, decoder=decoders[variant])


PRESETS = {
    **{
        f"sasformer_{name}": ModelConfig(encoder=mit, decoder=SASFormerConfig(head_width=width))
        for name, (mit, width, _) in _MIT_VARIANTS.items()
    },
    **{
        f"segformer_{name}": ModelConfig(encoder=mit, decoder=SegFormerConfig(head_width=width))
        for name, (mit, _, width) in _MIT_VARIANTS.items()
    },
    **{
        f"setr_{variant}_{name}": _make_setr_config(variant, *shape)
        for variant in ("naive", "pup", "mla")
        for name, shape in _VIT_VARIANTS.items()
    },
}


def get_preset(architecture: str) -> ModelConfig:
    """Return the configuration of `architecture`, or raise an error that lists the presets."""
    if architecture not in PRESETS:
        raise EdgesegError(
            f"{architecture!r} is not an architecture or a file.",
            f"Choose from: {', '.join(PRESETS)}.",
        )
    return PRESETS[architecture]


def infer_architecture_name(config: ModelConfig) -> str:
    """Return the preset with the family and encoder size of `config`, or else its family."""
    size_fields = {"widths", "depths", "width", "depth"}
    for name, preset in PRESETS.items():
        is_same_size = preset.encoder.model_dump(include=size_fields) == config.encoder.model_dump(
            include=size_fields
        )
        if is_same_size and preset.decoder.family == config.decoder.family:
            return name
    return config.decoder.family
