import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import EdgesegError, Size
from edgeseg.model_file.checksum import insert_checksum
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.checkpoint import load_checkpoint
from edgeseg.models.decoders.sasformer import SemanticCombiner
from edgeseg.models.layers import Projection
from edgeseg.models.loading import load_network
from edgeseg.models.network import build_meta_network, count_parameters
from edgeseg.models.presets import PRESETS
from tests.support.networks import build_tiny_network


@pytest.mark.parametrize(
    ("options", "params", "gmacs"),
    [
        ("sasformer_b0", 4.8e6, 5.0),
        ("sasformer_b2", 30.7e6, 36.6),
        ("sasformer_b0 --set shared_blocks=false", 7.94e6, 5.0),
        ("sasformer_b2 --set shared_blocks=false", 43.01e6, 36.61),
        ("sasformer_b0 --classes 19 --size 2048x1024", 4.8e6, 99.3),
        ("sasformer_b2 --classes 19 --size 2048x1024", 30.7e6, 512.7),
        ("segformer_b0", 3.75e6, 8.39),
        ("segformer_b2", 27.46e6, 62.34),
    ],
)
def test_complexity_is_within_three_percent_of_references(cli, options, params, gmacs):
    report = cli("info", "--classes", 150, "--size", "512x512", *options.split(), "--json").json
    assert report["params"] == pytest.approx(params, rel=0.03)
    assert report["gmacs"] == pytest.approx(gmacs, rel=0.03)
    assert report["gmacs_exported"] < report["gmacs"]


@pytest.mark.slow
def test_info_lists_every_preset_with_mmseg_parameter_counts(cli):
    table = cli("info", "--json").json
    assert len(table) == 21
    counts = [table[f"setr_{variant}_l"]["params"] for variant in ("naive", "pup", "mla")]
    # MMSegmentation's MLA keeps a class token that it never uses.
    assert counts == [304_449_686, 308_317_846, 309_415_062 - 1024]


@pytest.mark.parametrize(("name", "count"), [("b0", 3_319_392), ("b2", 24_196_288)])
def test_mit_parameter_count_matches_reference(name, count):
    assert (
        count_parameters(
            build_meta_network(ModelBuilder(f"segformer_{name}").build_metadata()).encoder
        )
        == count
    )


@pytest.mark.parametrize(
    ("attention", "affected_level_count"), [("successive", 3), ("cross", 1), ("self", 3)]
)
def test_finest_level_affects_expected_levels_in_one_block(attention, affected_level_count):
    extractor = build_tiny_network(attention=attention).decoder.extractor
    pooled = [torch.randn(1, 2, 2, width) for width in (32, 64, 160, 256)]
    changed = [torch.randn_like(pooled[0]), *pooled[1:]]
    differs = [
        not torch.equal(*pair) for pair in zip(*map(extractor, (pooled, changed)), strict=True)
    ]
    assert differs == [True] * affected_level_count + [False] * (3 - affected_level_count)


def test_combiner_applies_each_fusion_mode():
    features, semantics = torch.randn(2, 1, 2, 2, 4)
    for fusion, term in [
        ("product", 0),
        ("product_plus_features", features),
        ("product_plus_semantics", semantics),
    ]:
        combiner = SemanticCombiner(4, fusion)
        combiner.features.forward = combiner.semantics.forward = lambda levels, _: levels[0]
        torch.testing.assert_close(combiner(features, semantics), features * semantics + term)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ("sasformer_b0 --set attention=linear", "'successive', 'cross' or 'self'"),
        ("sasformer_b0 --set blocks=0", "blocks cannot be '0'"),
        ("sasformer_b0 --set blocks", "NAME=VALUE"),
        ("segformer_b0 --set attention=cross", "not a setting of this model"),
        ("segformer_b0 --set heads=1,2,3,8", "160 cannot be split between 3 heads"),
        ("setr_pup_s --set layer=12", "reads layer 12"),
        ("setr_pup_l --set depth=48", "past the limit"),
        ("setr_pup_s --size 500x500", "nearest size is 496x496"),
        ("setr_pup_s --classes 1", "--classes must be"),
    ],
)
def test_invalid_setting_is_named_in_error(cli, options, expected_message):
    assert expected_message in cli("info", *options.split()).error


def test_projection_output_is_equal_in_training_and_evaluation():
    projection = Projection([3, 5], 4)
    projection.norm = torch.nn.Identity()
    levels = [torch.randn(2, 8, 12, 3), torch.randn(2, 2, 3, 5)]
    torch.testing.assert_close(
        projection.train()(levels, (8, 12)), projection.eval()(levels, (8, 12))
    )


@given(st.sampled_from(list(PRESETS.values())), st.integers(0, 5000), st.integers(0, 5000))
def test_nearest_size_is_valid_and_within_half_divisor(config, width, height):
    size = config.get_nearest_size(Size(width, height))
    config.check_size(size)
    assert abs(size.width - min(max(width, config.size_divisor), 2048)) <= config.size_divisor / 2


def test_checkpoint_round_trips_weights_and_metadata(tiny_checkpoint):
    original, loaded = build_tiny_network(), load_checkpoint(tiny_checkpoint)
    torch.testing.assert_close(loaded.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert loaded.metadata.to_properties() == original.metadata.to_properties()


@pytest.mark.parametrize(
    ("corrupt", "expected_message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[: len(content) // 2], "is corrupt"),
        (lambda content: b"not a checkpoint at all", "is corrupt"),
        (lambda content: safetensors.torch.save({"a": torch.ones(1)}), "no edgeseg metadata"),
    ],
)
def test_corrupt_checkpoint_is_rejected(cli, tiny_checkpoint, corrupt, expected_message):
    Path("bad.safetensors").write_bytes(corrupt(tiny_checkpoint.read_bytes()))
    assert expected_message in cli("export", "--model", "bad.safetensors").error


@pytest.mark.parametrize(
    ("name", "tensor", "expected_message"),
    [
        ("decoder.classifier.bias", None, "is missing"),
        ("decoder.classifier.bias", torch.ones(3), "has shape"),
        ("decoder.classifier.bias", torch.full([11], torch.nan), "holds NaN"),
        ("extra", torch.ones(3), "is not part of"),
    ],
)
def test_invalid_tensor_is_named_in_error(name, tensor, expected_message):
    network = build_tiny_network()
    tensors = {k: v for k, v in (network.state_dict() | {name: tensor}).items() if v is not None}
    content = safetensors.torch.save(tensors, network.metadata.to_properties())
    Path("bad.safetensors").write_bytes(insert_checksum(content))
    with pytest.raises(EdgesegError, match=f"{name} {expected_message}"):
        load_checkpoint("bad.safetensors")


def test_newer_format_error_says_to_upgrade():
    metadata = {"edgeseg": json.dumps({"format_version": 99})}
    safetensors.torch.save_file({"a": torch.ones(1)}, "new.safetensors", metadata)
    with pytest.raises(EdgesegError, match="Upgrade edgeseg"):
        load_checkpoint("new.safetensors")


@pytest.mark.parametrize(
    ("model", "weights", "expected_message"),
    [
        ("sasformer_b9", None, "Choose from: sasformer_b0"),
        ("setr_pup_s", None, "No weights ship"),
        ("segformer_b0", "sasformer_b0", "holds a sasformer_b0"),
        ("gone.safetensors", None, "does not exist"),
        ("sasformer_b0", "gone.safetensors", "does not exist"),
        ("a.safetensors", "b.safetensors", "Omit weights"),
        ("model.onnx", None, "already exported"),
    ],
)
def test_invalid_model_name_error_gives_fix(model, weights, expected_message):
    with pytest.raises(EdgesegError, match=expected_message):
        load_network(model, weights)
