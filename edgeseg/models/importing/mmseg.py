"""Importing SegFormer and SETR checkpoints of MMSegmentation 0.x and 1.x."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from edgeseg.errors import EdgesegError
from edgeseg.files import require_file
from edgeseg.imaging.preprocess import Color
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Windows
from edgeseg.model_file.metadata import Metadata, generate_distinct_colors, make_placeholder_name
from edgeseg.models.config import MAX_SIDE, ModelConfig
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.vit import ViTConfig
from edgeseg.models.importing.key_mapping import KeyMapping, apply_key_mapping
from edgeseg.models.importing.metadata import (
    NVIDIA_TERMS,
    add_background_class,
    sanitize_class_names,
    wrap_config_errors,
)
from edgeseg.models.importing.mmseg_config import (
    Entry,
    find_entries,
    parse_config,
    read_architecture,
)
from edgeseg.models.importing.pickles import read_pickle, require_tensors
from edgeseg.models.network import Network, build_meta_network
from edgeseg.models.presets import PAPER_SIZE, infer_architecture_name
from edgeseg.models.weights import load_weights

CLASSIFIER = "decode_head.conv_seg"
# A test scale with a larger aspect ratio, such as ADE20K's 2048x512, sets only the short side.
MAX_FRAME_ASPECT = 3.5
UNUSED_KEY_PATTERN = r"^(auxiliary_head|data_preprocessor)\.|^backbone\.cls_token$"
KEY_MAPPING: KeyMapping = (
    (r"attention\.(?:query|key|value)\.", "attn.attn.in_proj_"),
    (r"attention\.output", "attn.attn.out_proj"),
    # MiT
    (r"(stages.*)attention_norm", r"\1norm1"),
    (r"(stages.*)ffn_norm", r"\1norm2"),
    (r"(stages.*)ffn\.expand", r"\1ffn.layers.0"),
    (r"(stages.*)ffn\.depthwise", r"\1ffn.layers.1"),
    (r"(stages.*)ffn\.reduce", r"\1ffn.layers.4"),
    (r"shrink\.conv", "attn.sr"),
    (r"shrink\.norm", "attn.norm"),
    (r"stages\.(\d)\.patches\.conv", r"layers.\1.0.projection"),
    (r"stages\.(\d)\.patches", r"layers.\1.0"),
    (r"stages\.(\d)\.blocks", r"layers.\1.1"),
    (r"stages\.(\d)\.norm", r"layers.\1.2"),
    # ViT
    (r"^encoder\.patches", "encoder.patch_embed.projection"),
    (r"positions\.table", "pos_embed"),
    (r"positions\.class_token", "cls_token"),
    (r"^encoder\.blocks", "encoder.layers"),
    (r"attention_norm|(?<=^encoder\.)norm", "ln1"),
    ("ffn_norm", "ln2"),
    (r"ffn\.expand", "ffn.layers.0.0"),
    (r"ffn\.reduce", "ffn.layers.1"),
    # Decoders
    (r"^(decoder\.(?:levels|fuse|head\.convs|projections|mixers|streams).*)\.norm\.", r"\1.bn."),
    (r"^decoder\.levels", "decode_head.convs"),
    (r"^decoder\.fuse\.linear", "decoder.fuse.conv"),
    (r"^decoder\.fuse", "decode_head.fusion_conv"),
    (r"^decoder\.head\.convs\.(\d+)", r"decode_head.up_convs.\1.0"),
    (r"^decoder\.head\.norm", "decode_head.norm"),
    (r"^decoder\.norms", "neck.norm"),
    (r"^decoder\.projections", "neck.mla.channel_proj"),
    (r"^decoder\.mixers", "neck.mla.feat_extract"),
    (r"^decoder\.streams", "decode_head.up_convs"),
    (r"^decoder\.(head\.)?classifier", CLASSIFIER),
    (r"^encoder", "backbone"),
)

log = logging.getLogger(__name__)


def load_mmseg(path: Path) -> Network:
    """Return the network in the MMSegmentation checkpoint at `path`."""
    content = read_pickle(require_file(path, "checkpoint"))
    tensors = require_tensors(content.get("state_dict", content), path)
    if not any(name.startswith("backbone.") for name in tensors):
        raise EdgesegError(
            f"{path} is not an MMSegmentation checkpoint: it has tensors such as {min(tensors)}, "
            "and none under backbone.",
            "For a transformers model, give its directory.",
        )
    if "backbone.patch_embed1.proj.weight" in tensors:
        raise EdgesegError(
            f"{path} is in the format of NVIDIA's own SegFormer code, not MMSegmentation's.",
            "Use the same weights from Hugging Face, such as "
            "nvidia/segformer-b0-finetuned-ade-512-512.",
        )
    if f"{CLASSIFIER}.bias" not in tensors:
        raise EdgesegError(f"{path} cannot be loaded: the tensor {CLASSIFIER}.bias is missing.")
    with wrap_config_errors(path):
        meta = content.get("meta") or {}
        settings = parse_config(meta.get("cfg") or meta.get("config") or "")
        if not (model := settings.get("model") or {}):
            log.info("%s holds no config, so the published configs' values are assumed.", path)
        config = read_architecture(model, tensors, path)
        if len(tensors[f"{CLASSIFIER}.bias"]) == 1:
            threshold = model.get("decode_head", {}).get("threshold") or 0.3
            add_background_class(tensors, CLASSIFIER, threshold)
        classes, colors = _read_classes(meta, len(tensors[f"{CLASSIFIER}.bias"]), path)
        mean, std, is_rgb = _read_normalization(settings)
        size, windows = _read_geometry(settings, config)
    metadata = Metadata(
        infer_architecture_name(config),
        config.model_dump(),
        classes,
        colors,
        size,
        mean if is_rgb else mean[::-1],
        std if is_rgb else std[::-1],
        windows=windows,
        terms=NVIDIA_TERMS if isinstance(config.encoder, MiTConfig) else "",
        imported=True,
    )
    network = build_meta_network(metadata)
    load_weights(
        network, tensors, path, partial(apply_key_mapping, KEY_MAPPING), UNUSED_KEY_PATTERN
    )
    if not is_rgb:
        first_conv = next(module for module in network.modules() if isinstance(module, nn.Conv2d))
        first_conv.weight.data = first_conv.weight.data.flip(1)
    return network


def _read_classes(
    meta: Entry, class_count: int, path: Path
) -> tuple[tuple[str, ...], tuple[Color, ...]]:
    dataset_meta = meta.get("dataset_meta") or {
        "classes": meta.get("CLASSES"),
        "palette": meta.get("PALETTE"),
    }
    names, palette = dataset_meta.get("classes"), dataset_meta.get("palette")
    if not isinstance(names, list | tuple) or len(names) != class_count:
        log.info("%s does not name its %d classes, so they are numbered.", path, class_count)
        names = [make_placeholder_name(index) for index in range(class_count)]
    colors = generate_distinct_colors(class_count)
    if (
        isinstance(palette, list | tuple)
        and len(palette) == class_count
        and all(map(_is_color, palette))
    ):
        colors = tuple(map(tuple, palette))
    return sanitize_class_names(names, path), colors


def _is_color(value: Any) -> bool:
    is_triple = isinstance(value, list | tuple) and len(value) == 3
    return is_triple and all(isinstance(part, int) and 0 <= part <= 255 for part in value)


def _read_normalization(settings: Entry) -> tuple[tuple[float, ...], tuple[float, ...], bool]:
    """Return the mean and deviation in the network's channel order, and whether that is RGB."""
    if not settings.get("model"):
        return Metadata.mean, Metadata.std, True
    preprocessor = settings["model"].get("data_preprocessor") or settings.get("data_preprocessor")
    if preprocessor:
        is_rgb = preprocessor.get("bgr_to_rgb") or preprocessor.get("rgb_to_bgr")
    else:  # Before MMSegmentation 1.0, normalization was a step of the test pipeline.
        preprocessor = next(
            find_entries(_get_test_pipelines(settings), "Normalize"), settings.get("img_norm_cfg")
        )
        is_rgb = preprocessor and preprocessor.get("to_rgb", True)
    if not preprocessor or preprocessor.get("mean") is None:
        return (0, 0, 0), (1, 1, 1), bool(is_rgb)
    mean, std = (
        tuple(float(value) for value, _ in zip(preprocessor[name], "rgb", strict=True))
        for name in ("mean", "std")
    )
    return mean, std, bool(is_rgb)


def _get_test_pipelines(settings: Entry) -> list[Any]:
    legacy_pipeline = (settings.get("data") or {}).get("test")
    return [settings.get("test_dataloader"), legacy_pipeline, settings.get("test_pipeline")]


def _read_geometry(settings: Entry, config: ModelConfig) -> tuple[Size, Windows | None]:
    """Return the input size and windows that best match MMSegmentation's test settings."""
    model = settings.get("model") or {}
    test_config = model.get("test_cfg") or {}
    resize = next(find_entries(_get_test_pipelines(settings), "Resize", "MultiScaleFlipAug"), {})
    scale = resize.get("scale") or resize.get("img_scale")
    scale = Size(*scale) if isinstance(scale, list) and isinstance(scale[0], int) else None
    if test_config.get("mode") == "slide":
        size = config.get_nearest_size(Size(*test_config["crop_size"][::-1]))
        return size, Windows(min(*test_config["stride"], *size), scale and min(scale))
    if scale and max(scale) <= min(MAX_FRAME_ASPECT * min(scale), MAX_SIDE + 1):
        return config.get_nearest_size(scale), None
    sides = (model.get("data_preprocessor") or {}).get("size") or settings.get("crop_size")
    if isinstance(config.encoder, ViTConfig):
        sides = [count * config.encoder.patch for count in config.encoder.grid]
    size = config.get_nearest_size(Size(*sides[::-1]) if sides else PAPER_SIZE)
    return size, Windows(None, min(scale)) if scale else None
