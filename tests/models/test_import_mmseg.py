"""Importing MMSegmentation's files. scripts/compare_mmseg.py compares logits with the library."""

import os
import re
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pytest
import torch

from edgeseg import Windows
from edgeseg.data.labels import camvid
from edgeseg.models.loading import load_network
from tests.support.networks import build_tiny_network, generate_random_images

MODEL = """
model = dict(
    type='EncoderDecoder',
    backbone=dict(type='VisionTransformer', img_size=(512, 512), embed_dims=64, num_layers=1,
        num_heads=1, out_indices=-1, norm_cfg=dict(type='LN', eps=1e-06),
        interpolate_mode='bilinear'),
    decode_head=dict(type='mmseg.SETRUPHead', channels=16, num_convs=4, up_scale=2, in_index=0,
        align_corners=False),
    test_cfg=dict(mode='slide', crop_size=(64, 128), stride=(48, 48)))
"""
NORMALIZATION = "mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]"
VERSION_1 = f"""{MODEL}
data_preprocessor = dict(type='SegDataPreProcessor', {NORMALIZATION}, bgr_to_rgb=True)
test_pipeline = [dict(type='Resize', scale=(2048, 96), keep_ratio=True)]
"""
VERSION_0 = f"""{MODEL}
data = dict(test=dict(pipeline=[dict(type='MultiScaleFlipAug', img_scale=(2048, 96),
    transforms=[dict(type='Normalize', {NORMALIZATION}, to_rgb=True)])]))
"""


# From edgeseg's key prefixes to those in the state_dicts of mmsegmentation 1.2.2's own modules. #
# is an index, and QKV is a projection. This table must stay independent of the importer's.
MMSEG_PREFIXES = {
    "encoder.stages.#.patches.conv.": r"backbone.layers.\1.0.projection.",
    "encoder.stages.#.patches.norm.": r"backbone.layers.\1.0.norm.",
    "encoder.stages.#.blocks.#.attention_norm.": r"backbone.layers.\1.1.\2.norm1.",
    "encoder.stages.#.blocks.#.attention.QKV.": r"backbone.layers.\1.1.\2.attn.attn.in_proj_",
    "encoder.stages.#.blocks.#.attention.output.": r"backbone.layers.\1.1.\2.attn.attn.out_proj.",
    "encoder.stages.#.blocks.#.shrink.conv.": r"backbone.layers.\1.1.\2.attn.sr.",
    "encoder.stages.#.blocks.#.shrink.norm.": r"backbone.layers.\1.1.\2.attn.norm.",
    "encoder.stages.#.blocks.#.ffn_norm.": r"backbone.layers.\1.1.\2.norm2.",
    "encoder.stages.#.blocks.#.ffn.expand.": r"backbone.layers.\1.1.\2.ffn.layers.0.",
    "encoder.stages.#.blocks.#.ffn.depthwise.": r"backbone.layers.\1.1.\2.ffn.layers.1.",
    "encoder.stages.#.blocks.#.ffn.reduce.": r"backbone.layers.\1.1.\2.ffn.layers.4.",
    "encoder.stages.#.norm.": r"backbone.layers.\1.2.",
    "encoder.patches.": "backbone.patch_embed.projection.",
    "encoder.positions.table": "backbone.pos_embed",
    "encoder.positions.class_token": "backbone.cls_token",
    "encoder.blocks.#.attention_norm.": r"backbone.layers.\1.ln1.",
    "encoder.blocks.#.attention.QKV.": r"backbone.layers.\1.attn.attn.in_proj_",
    "encoder.blocks.#.attention.output.": r"backbone.layers.\1.attn.attn.out_proj.",
    "encoder.blocks.#.ffn_norm.": r"backbone.layers.\1.ln2.",
    "encoder.blocks.#.ffn.expand.": r"backbone.layers.\1.ffn.layers.0.0.",
    "encoder.blocks.#.ffn.reduce.": r"backbone.layers.\1.ffn.layers.1.",
    "decoder.levels.#.conv.": r"decode_head.convs.\1.conv.",
    "decoder.levels.#.norm.": r"decode_head.convs.\1.bn.",
    "decoder.fuse.linear.": "decode_head.fusion_conv.conv.",
    "decoder.fuse.norm.": "decode_head.fusion_conv.bn.",
    "decoder.classifier.": "decode_head.conv_seg.",
    "decoder.head.norm.": "decode_head.norm.",
    "decoder.head.convs.#.conv.": r"decode_head.up_convs.\1.0.conv.",
    "decoder.head.convs.#.norm.": r"decode_head.up_convs.\1.0.bn.",
    "decoder.head.classifier.": "decode_head.conv_seg.",
    "decoder.norms.#.": r"neck.norm.\1.",
    "decoder.projections.#.conv.": r"neck.mla.channel_proj.\1.conv.",
    "decoder.projections.#.norm.": r"neck.mla.channel_proj.\1.bn.",
    "decoder.mixers.#.conv.": r"neck.mla.feat_extract.\1.conv.",
    "decoder.mixers.#.norm.": r"neck.mla.feat_extract.\1.bn.",
    "decoder.streams.#.#.conv.": r"decode_head.up_convs.\1.\2.conv.",
    "decoder.streams.#.#.norm.": r"decode_head.up_convs.\1.\2.bn.",
}
NARROW_VIT = {"width": 64, "heads": 1, "ffn_width": 256, "head_width": 16}


class HistoryBuffer:
    def __init__(self):
        self.values, self.statistic = np.ones(3), HistoryBuffer.mean

    def mean(self): ...


class ConfigDict(dict): ...


class CallOnUnpickle:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


def to_regex(prefix):
    return prefix.replace(".", r"\.").replace("#", r"(\d+)").replace("QKV", "(?:query|key|value)")


def to_mmseg_key(key):
    """Return MMSegmentation's key for a tensor, from the one entry of the table that matches."""
    (mmseg_key,) = (
        match.expand(template) + key[match.end() :]
        for pattern, template in MMSEG_PREFIXES.items()
        if (match := re.match(to_regex(pattern), key))
    )
    return mmseg_key


def build_mmseg_state(network):
    state = {}
    for key, tensor in network.state_dict().items():
        name = to_mmseg_key(key)
        # MMSegmentation uses 1x1 convolutions in its heads and in MiT's feed-forward layers.
        is_conv = tensor.ndim == 2 and re.match(r"decode_head|backbone.layers.\d.1.\d.ffn", name)
        tensor = tensor[..., None, None] if is_conv else tensor
        # The query, key and value are concatenated in this order, which is also the state_dict's.
        state[name] = torch.cat([state[name], tensor]) if name in state else tensor
    return state | {"auxiliary_head.0.conv_seg.bias": torch.ones(11)}


def save_mmseg_checkpoint(state, **meta):
    """Write model.pth with objects of an mmengine that is not installed when the file is read."""
    library = ModuleType("mmengine")
    for stubbed_class in (HistoryBuffer, ConfigDict):
        stubbed_class.__module__ = "mmengine"
        setattr(library, stubbed_class.__name__, stubbed_class)
    HistoryBuffer.mean.__module__ = "mmengine"
    hub = {"loss": HistoryBuffer(), "cfg": ConfigDict(a=1), "n": defaultdict(list, a=[1])}
    with patch.dict(sys.modules, mmengine=library):
        torch.save({"meta": meta, "state_dict": state, "message_hub": hub}, "model.pth")


@torch.no_grad()
def assert_same_logits(imported, network, flip=False):
    images = generate_random_images(network.metadata.size)
    torch.testing.assert_close(imported(images), network(images.flip(-1) if flip else images))


@pytest.mark.parametrize(
    "meta",
    [
        {"cfg": VERSION_1, "dataset_meta": {"classes": camvid.CLASSES, "palette": camvid.COLORS}},
        {"config": VERSION_0, "CLASSES": camvid.CLASSES, "PALETTE": camvid.COLORS},
    ],
    ids=["1.x", "0.x"],
)
def test_import_reads_classes_and_preprocessing(meta):
    network = build_tiny_network("setr_pup_s", **NARROW_VIT)
    save_mmseg_checkpoint(build_mmseg_state(network), **meta)
    imported = load_network("model.pth")
    assert_same_logits(imported, network)
    metadata = imported.metadata
    assert (metadata.classes, metadata.colours) == (camvid.CLASSES, camvid.COLORS)
    assert (metadata.architecture, metadata.size, metadata.windows) == (
        "setr_pup",
        (128, 64),
        Windows(48, 96),
    )


@pytest.mark.parametrize(
    ("scale", "size", "windows"),
    [("(256, 128)", (256, 128), None), ("(2048, 96)", (512, 512), Windows(None, 96))],
)
def test_whole_image_mode_keeps_test_scale(scale, size, windows):
    config = VERSION_1.replace("'slide'", "'whole'").replace("(2048, 96)", scale)
    save_mmseg_checkpoint(
        build_mmseg_state(build_tiny_network("setr_pup_s", **NARROW_VIT)), cfg=config
    )
    metadata = load_network("model.pth").metadata
    assert (metadata.size, metadata.windows) == (size, windows)


def test_bgr_model_receives_bgr_channels():
    network = build_tiny_network("setr_pup_s", **NARROW_VIT)
    save_mmseg_checkpoint(
        build_mmseg_state(network), cfg=VERSION_1.replace("bgr_to_rgb=True", "bgr_to_rgb=False")
    )
    assert_same_logits(load_network("model.pth"), network, flip=True)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("segformer_b0", {"level_norm": True}),
        ("setr_naive_s", NARROW_VIT),
        ("setr_pup_s", NARROW_VIT),
        ("setr_mla_s", NARROW_VIT | {"depth": 4, "stream_width": 8}),
    ],
)
def test_bare_state_dict_is_inferred_from_shapes(architecture, settings):
    network = build_tiny_network(architecture, **settings)
    torch.save({f"module.{k}": v for k, v in build_mmseg_state(network).items()}, "model.pth")
    assert_same_logits(load_network(architecture, "model.pth"), network)


@pytest.mark.parametrize(
    ("name", "tensor", "expected_message"),
    [
        ("backbone.layers.0.attn.attn.in_proj_weight", None, "is missing"),
        (
            "backbone.layers.0.attn.attn.in_proj_bias",
            torch.ones(64),
            "has shape [64], not [192]",
        ),
        ("backbone.ln_pre.weight", torch.ones(64), "is not part of"),
    ],
)
def test_invalid_tensor_is_named_in_error(cli, name, tensor, expected_message):
    state = build_mmseg_state(build_tiny_network("setr_pup_s", **NARROW_VIT)) | {name: tensor}
    save_mmseg_checkpoint(
        {key: value for key, value in state.items() if value is not None}, cfg=VERSION_1
    )
    assert f"{name} {expected_message}" in cli("info", "model.pth").error


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("align_corners=False", "align_corners=True", "align_corners = True"),
        ("SETRUPHead", "UPerHead", "is UPerHead"),
        ("channels=16,", "", "lack the entry 'channels'"),
        ("model = dict(", "model = dict((", "are damaged"),
    ],
)
def test_unsupported_config_is_rejected(cli, old, new, expected_message):
    save_mmseg_checkpoint(
        build_mmseg_state(build_tiny_network("setr_pup_s", **NARROW_VIT)),
        cfg=VERSION_1.replace(old, new),
    )
    assert expected_message in cli("info", "model.pth").error


def test_import_executes_no_code_from_file(cli):
    state, code = (
        build_mmseg_state(build_tiny_network("setr_pup_s", **NARROW_VIT)),
        "open('ran', 'w')",
    )
    save_mmseg_checkpoint(
        state, cfg=f"{VERSION_1}\nx = {code}\n{code}", note=CallOnUnpickle(np.save, "ran")
    )
    assert cli("info", "model.pth").code == 0
    for payload in (CallOnUnpickle(eval, code), CallOnUnpickle(os.mkdir, "ran")):
        save_mmseg_checkpoint(state, note=payload)
        assert "nothing in it was run" in cli("info", "model.pth").error
        torch.save({"meta": payload}, "model.pth", _use_new_zipfile_serialization=False)
        assert "before 1.6. Nothing in it was run" in cli("info", "model.pth").error
    assert not list(Path().glob("ran*"))


def test_truncated_file_is_rejected(cli):
    save_mmseg_checkpoint(build_mmseg_state(build_tiny_network("setr_pup_s", **NARROW_VIT)))
    Path("cut.pth").write_bytes(Path("model.pth").read_bytes()[:100_000])
    assert "corrupt" in cli("info", "cut.pth").error
