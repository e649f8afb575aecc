"""Reading the architecture of an MMSegmentation checkpoint.

The checkpoint's config is Python source, which is parsed and never executed. A bare state_dict has
no config, so its settings come from the tensors' shapes and from the published configs.
"""

import ast
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from edgeseg.errors import EdgesegError
from edgeseg.models.config import ModelConfig
from edgeseg.models.decoders.segformer import SegFormerConfig
from edgeseg.models.decoders.setr import MLAConfig, UpConfig
from edgeseg.models.encoders.mit import MiTConfig
from edgeseg.models.encoders.vit import ViTConfig

Entry = dict[str, Any]

SUPPORTED_TYPES = {
    "backbone": ("MixVisionTransformer", "VisionTransformer"),
    "neck": ("MLANeck",),
    "decode_head": ("SegformerHead", "SETRUPHead", "SETRMLAHead"),
}
# Settings that change the output but no tensor shape, with the only supported value of each.
REQUIRED_VALUES: dict[str, Entry] = {
    "backbone": {"strides": [4, 2, 2, 2], "act_cfg": "GELU", "out_origin": False},
    "neck": {"act_cfg": "ReLU", "norm_cfg": "BN"},
    "decode_head": {"align_corners": False, "interpolate_mode": "bilinear", "act_cfg": "ReLU"},
}


def read_architecture(
    model: Entry, tensors: Mapping[str, Tensor], source_name: object
) -> ModelConfig:
    """Return the configuration of a checkpoint's network.

    Args:
        model: the `model` entry of the checkpoint's config, or an empty dictionary if it has none.
        tensors: the checkpoint's tensors.
        source_name: the checkpoint's name, for error messages.
    """
    model = model or _infer_model_entry(tensors, source_name)
    _require_supported(model, source_name)
    backbone, head = model["backbone"], model["decode_head"]
    if get_entry_type(head) == "SegformerHead":
        stages = backbone.get("out_indices", range(4))
        if [stages[index] for index in head["in_index"]] != [0, 1, 2, 3]:
            raise EdgesegError(f"The head in {source_name} does not read the four stages in order.")
        decoder = SegFormerConfig(head_width=head["channels"], level_norm=True)
        return ModelConfig(encoder=_read_mit_config(backbone), decoder=decoder)

    encoder = _read_vit_config(
        backbone, has_patch_bias="backbone.patch_embed.projection.bias" in tensors
    )
    layers = backbone.get("out_indices", -1)
    if isinstance(layers, int):
        layers = [layers % encoder.depth]
    layers = sorted(layers)
    scale = head.get("up_scale", 4)
    if get_entry_type(head) == "SETRMLAHead":
        if list(head["in_index"]) != [0, 1, 2, 3]:
            raise EdgesegError(
                f"The head in {source_name} does not read the four streams in order."
            )
        mla = MLAConfig(
            head_width=model["neck"]["out_channels"],
            stream_width=head.get("mla_channels", 128),
            scale=scale,
            layers=tuple(layers),
        )
        return ModelConfig(encoder=encoder, decoder=mla)
    convs = head.get("num_convs", 1)
    up = UpConfig(
        head_width=head["channels"],
        convs=convs,
        kernel=head.get("kernel_size", 3),
        scale=scale,
        upsample_logits=scale**convs != encoder.patch,
        layer=layers[head.get("in_index", -1)],
    )
    return ModelConfig(encoder=encoder, decoder=up)


def _require_supported(model: Entry, source_name: object) -> None:
    for part, types in SUPPORTED_TYPES.items():
        if not (entry := model.get(part)):
            continue
        if not isinstance(entry, dict) or get_entry_type(entry) not in types:
            actual_type = get_entry_type(entry) if isinstance(entry, dict) else "a list"
            raise EdgesegError(
                f"The {part} in {source_name} is {actual_type}.",
                f"edgeseg reads SegFormer and SETR, whose {part} is {' or '.join(types)}.",
            )
        for name, expected in REQUIRED_VALUES[part].items():
            # The neck is the only part that has no activation or norm by default.
            value = entry.get(name, None if part == "neck" else expected)
            if isinstance(value, dict):
                value = get_entry_type(value).removeprefix("Sync")
            if value != expected:
                raise EdgesegError(
                    f"{source_name} has {part}.{name} = {value}; edgeseg needs {expected}."
                )


def _read_mit_config(backbone: Entry) -> MiTConfig:
    heads = backbone.get("num_heads", [1, 2, 4, 8])
    return MiTConfig(
        widths=tuple(backbone.get("embed_dims", 64) * count for count in heads),
        depths=backbone.get("num_layers", [3, 4, 6, 3]),
        heads=heads,
        reductions=backbone.get("sr_ratios", [8, 4, 2, 1]),
        expansions=(backbone.get("mlp_ratio", 4),) * 4,
        epsilon=backbone.get("norm_cfg", {"eps": 1e-6}).get("eps", 1e-5),
    )


def _read_vit_config(backbone: Entry, has_patch_bias: bool) -> ViTConfig:
    width, patch = backbone.get("embed_dims", 768), backbone.get("patch_size", 16)
    sides = backbone.get("img_size", 224)
    sides = [sides] if isinstance(sides, int) else sides
    return ViTConfig(
        width=width,
        depth=backbone.get("num_layers", 12),
        heads=backbone.get("num_heads", 12),
        ffn_width=backbone.get("mlp_ratio", 4) * width,
        patch=patch,
        grid=(sides[0] // patch, sides[-1] // patch),
        position_mode=backbone.get("interpolate_mode", "bicubic"),
        class_token=backbone.get("with_cls_token", True),
        patch_bias=has_patch_bias,
        final_norm=backbone.get("final_norm", False),
        epsilon=backbone.get("norm_cfg", {}).get("eps", 1e-5),
    )


def _infer_model_entry(tensors: Mapping[str, Tensor], source_name: object) -> Entry:
    def get_shape(name: str) -> tuple[int, ...]:
        if name not in tensors:
            raise EdgesegError(f"{source_name} cannot be loaded: the tensor {name} is missing.")
        return tuple(tensors[name].shape)

    def count_children(prefix: str) -> int:
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in tensors)
        return max((int(match[1]) + 1 for match in matches if match), default=0)

    channels = get_shape("decode_head.conv_seg.weight")[1]
    if count_children("decode_head.convs"):
        widths = [get_shape(f"backbone.layers.{stage}.2.weight")[0] for stage in range(4)]
        mit = {
            "type": "MixVisionTransformer",
            "embed_dims": widths[0],
            "num_heads": [width // widths[0] for width in widths],
            "num_layers": [count_children(f"backbone.layers.{stage}.1") for stage in range(4)],
        }
        head = {"type": "SegformerHead", "channels": channels, "in_index": range(4)}
        return {"backbone": mit, "decode_head": head}

    _, tokens, width = get_shape("backbone.pos_embed")
    patch = get_shape("backbone.patch_embed.projection.weight")[-1]
    depth = count_children("backbone.layers")
    vit: Entry = {
        "type": "VisionTransformer",
        "img_size": patch * math.isqrt(tokens - 1),
        "patch_size": patch,
        "embed_dims": width,
        "num_layers": depth,
        "num_heads": width // 64,
        "interpolate_mode": "bilinear",
        "norm_cfg": {"eps": 1e-6},
    }
    if count_children("neck.norm"):
        vit |= {"with_cls_token": False, "out_indices": [depth * n // 4 - 1 for n in (1, 2, 3, 4)]}
        neck = {
            "type": "MLANeck",
            "out_channels": get_shape("neck.mla.channel_proj.0.conv.weight")[0],
            **REQUIRED_VALUES["neck"],
        }
        head = {"type": "SETRMLAHead", "mla_channels": channels // 4, "in_index": range(4)}
        return {"backbone": vit, "neck": neck, "decode_head": head}
    convs = count_children("decode_head.up_convs")
    head = {
        "type": "SETRUPHead",
        "channels": channels,
        "num_convs": convs,
        "kernel_size": get_shape("decode_head.up_convs.0.0.conv.weight")[-1],
        "up_scale": 2 if convs == 4 else 4,
    }
    return {"backbone": vit, "decode_head": head}


def parse_config(text: str) -> dict[str, Any]:
    """Return the top-level assignments in `text`, with None for a value that is not literal."""
    return {
        target.id: _evaluate_literal(statement.value)
        for statement in ast.parse(text).body
        if isinstance(statement, ast.Assign)
        for target in statement.targets
        if isinstance(target, ast.Name)
    }


def _evaluate_literal(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number) | float(number))):
            return -number
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate_literal(item) for item in items]
        case ast.Dict(keys, values):
            return dict(
                zip(map(_evaluate_literal, keys), map(_evaluate_literal, values), strict=True)
            )
        case ast.Call(ast.Name("dict"), positional, keywords):
            entries = dict(*map(_evaluate_literal, positional))
            return entries | {keyword.arg: _evaluate_literal(keyword.value) for keyword in keywords}
    return None


def get_entry_type(entry: dict[str, Any]) -> str:
    """Return the `type` of a config `entry`, without a scope or module prefix."""
    return str(entry.get("type")).rpartition(".")[2].replace("SegFormer", "Segformer")


def find_entries(value: Any, *types: str) -> Iterator[dict[str, Any]]:
    """Yield the config entries of the given types, at any depth.

    Args:
        value: a parsed config, or a part of one.
        types: the values of `type` to match.
    """
    if isinstance(value, dict):
        if get_entry_type(value) in types:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from find_entries(item, *types)
