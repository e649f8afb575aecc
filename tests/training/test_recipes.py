from pathlib import Path

import numpy as np
import pytest
import torch

from edgeseg import EdgesegError, Recipe, Size, Windows, load_recipe
from edgeseg.data.augmentation import AUGMENTATIONS, sample_random_crop
from edgeseg.data.checks.scan import get_most_common_size, scan_samples
from edgeseg.data.dataset import open_dataset
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.models.checkpoint import save_checkpoint
from edgeseg.models.presets import get_preset
from edgeseg.progress import ignore_progress
from edgeseg.training.crops import CropDataset
from edgeseg.training.geometry import resolve_flip_setting
from edgeseg.training.initializer import ModelInitializer
from edgeseg.training.loss import TrainingModel
from edgeseg.training.optimizers import build_optimizers
from edgeseg.training.recipe_loading import apply_model_defaults
from tests.support.networks import build_tiny_network


@pytest.mark.parametrize(
    ("data", "model", "expected"),
    [
        ("ade20k", "sasformer_b0", ("adamw", 6e-5, 160_000, 16, 512, Windows(None, 512))),
        ("cityscapes", "segformer_b2", ("adamw", 6e-5, 160_000, 8, 1024, Windows(768, 1024))),
        ("ade20k", "setr_naive_l", ("sgd", 0.01, 160_000, 16, 512, Windows(341, 512))),
        ("ade20k", "setr_pup_b", ("sgd", 0.001, 160_000, 16, 512, Windows(341, 512))),
        ("cityscapes", "setr_mla_s", ("sgd", 0.002, 80_000, 8, 768, Windows(512, 1024))),
    ],
)
def test_paper_recipes_match_published_values(data, model, expected):
    recipe = apply_model_defaults(load_recipe(data), get_preset(model), "imported")
    assert (
        recipe.optimiser,
        recipe.learning_rate,
        recipe.steps,
        recipe.batch,
        recipe.crop,
        recipe.windows,
    ) == expected
    assert recipe.decoder_factor == 10


@pytest.mark.parametrize(
    ("model", "weight_source", "overrides", "expected"),
    [
        ("sasformer_b0", "random", {}, ("muon", 0.006)),
        ("segformer_b0", "random", {"learning_rate": 0.002}, ("muon", 0.002)),
        ("sasformer_b0", "random", {"optimiser": "adamw"}, ("adamw", 0.002)),
        ("sasformer_b2", "random", {}, ("muon", 0.002)),
        ("sasformer_b0", "own", {}, ("muon", 0.001)),
        ("sasformer_b0", "own", {"optimiser": "adamw"}, ("adamw", 5e-5)),
        ("sasformer_b0", "own", {"qat": True}, ("adamw", 2e-5)),
        ("sasformer_b2", "own", {}, ("adamw", 5e-5)),
        ("segformer_b0", "imported", {}, ("adamw", 5e-5)),
        ("setr_pup_s", "imported", {}, ("adamw", 1e-5)),
    ],
)
def test_default_learning_rate_depends_on_model_and_weight_source(
    model, weight_source, overrides, expected
):
    recipe = apply_model_defaults(Recipe(**overrides), get_preset(model), weight_source)
    assert (recipe.optimiser, recipe.learning_rate) == expected


def test_imported_weight_source_survives_checkpoint(synthetic_dataset, tiny_vit):
    weight_sources = [
        ModelInitializer("sasformer_b0", w, None, {}).weight_source for w in (None, "sasformer_b0")
    ]
    assert weight_sources == ["random", "own"]
    initializer = ModelInitializer("setr_naive_s", None, tiny_vit, {})
    metadata = initializer.build_metadata(
        open_dataset(synthetic_dataset), initializer.config.get_nearest_size(Size(64, 64)), None
    )
    save_checkpoint(initializer.build_network(metadata, 0), Path("best.safetensors"))
    assert (
        initializer.weight_source
        == ModelInitializer("best.safetensors", None, None, {}).weight_source
        == "imported"
    )


@pytest.mark.parametrize(
    ("name", "overrides", "expects_flips"),
    [
        ("upright", {}, True),
        ("left_lane", {}, False),
        ("LaneRight", {}, False),
        ("ONCOMING LANE", {}, False),
        ("left_lane", {"flip": True}, True),
        ("port", {"flip": False}, False),
    ],
)
def test_flip_sensitive_class_disables_flips(name, overrides, expects_flips):
    class SplitSample:
        def load(self):
            return np.zeros((64, 64, 3), np.uint8), np.int16(np.indices((64, 64))[1] >= 32)

    recipe = apply_model_defaults(Recipe(**overrides), get_preset("sasformer_b0"), "random")
    recipe, size = resolve_flip_setting(recipe, ["floor", name]), Size(64, 64)
    crops = CropDataset([SplitSample()], np.ones((1, 2), int), size, size, recipe)
    columns = [np.nonzero(crops[crop_index].labels == 1)[1].mean() for crop_index in range(20)]
    assert (min(columns) < 32) == expects_flips


def test_most_common_size_ignores_outlier():
    frames = [
        SyntheticScene(0, Size(64, 96)),
        *(SyntheticScene(seed, Size(128, 64)) for seed in range(3)),
    ]
    assert get_most_common_size(scan_samples(frames, 11, ignore_progress)) == (128, 64)


def test_arguments_override_file_which_overrides_paper():
    text = (
        'base = "ade20k"\r\nbatch = 4\r\nsteps = 9\r\nsize = "64x128"\r\n[model]\r\nblocks = 2\r\n'
    )
    Path("my.toml").write_text(text, "utf-8-sig")
    overrides = load_recipe("my.toml", minutes=5, model={"attention": "cross"})
    recipe = apply_model_defaults(overrides, get_preset("sasformer_b0"), "imported")
    assert (recipe.batch, recipe.steps, recipe.minutes, recipe.crop) == (4, None, 5, 512)
    assert (recipe.size, recipe.model) == ((64, 128), {"blocks": 2, "attention": "cross"})


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("lr = 0.1", "'lr' is not a setting. Choose from: .*learning_rate"),
        ("batch = 'many'", "batch cannot be 'many'"),
        ("learning_rate = nan", "learning_rate cannot be nan"),
        ("size = 512", "size cannot be 512"),
        ("batch = ", "is not TOML"),
    ],
)
def test_invalid_recipe_file_is_rejected(text, expected_message):
    Path("my.toml").write_text(text)
    with pytest.raises(EdgesegError, match=expected_message):
        load_recipe("my.toml")


def test_learning_rate_schedules_warm_up_and_decay():
    b0, setr = get_preset("sasformer_b0"), get_preset("setr_pup_s")
    linear, poly = (
        apply_model_defaults(load_recipe("ade20k"), config, "imported") for config in (b0, setr)
    )
    assert linear.compute_learning_rate_factor(749, 0) == 0.5
    assert linear.compute_learning_rate_factor(80_000, 0.5) == 0.5
    assert (
        apply_model_defaults(
            load_recipe("ade20k", steps=200), b0, "imported"
        ).compute_learning_rate_factor(10, 0.05)
        > 0.9
    )
    assert (
        poly.compute_learning_rate_factor(0, 0),
        poly.compute_learning_rate_factor(80_000, 0.5),
    ) == (1, 0.5**0.9)


def test_parameter_groups_set_weight_decay_and_decoder_rate():
    model = TrainingModel(build_tiny_network("setr_pup_s"), False)
    recipe = Recipe(optimiser="adamw", learning_rate=1, decoder_factor=10, weight_decay=0.01)
    (optimizer,) = build_optimizers(model, recipe, torch.float32)
    assert isinstance(optimizer, torch.optim.AdamW)
    group = {w: (g["peak"], g["weight_decay"]) for g in optimizer.param_groups for w in g["params"]}
    block = model.network.encoder.blocks[0]
    assert (group[block.ffn.expand.weight], group[block.ffn_norm.weight]) == ((1, 0.01), (1, 0))
    assert group[model.auxiliary[0].classifier.weight] == (10, 0.01)
    assert len(group) == len(list(model.parameters()))


def test_paper_augmentation_avoids_single_class_crops():
    labels = np.zeros((128, 256), np.int16)
    labels[:, 128:] = 1
    image, rng = np.zeros((128, 256, 3), np.uint8), np.random.default_rng(0)
    crop = (256, 128), Size(64, 64)
    mixed_fractions = {
        name: np.mean(
            [
                0.25 < sample_random_crop(image, labels, *crop, augmentation, rng)[1].mean() < 0.75
                for _ in range(100)
            ]
        )
        for name, augmentation in AUGMENTATIONS.items()
    }
    assert mixed_fractions["paper"] > 0.5 > 2 * mixed_fractions["camera"]


@pytest.mark.usefixtures("skip_int8_search")
def test_paper_recipe_stores_windows_in_checkpoint(cli, synthetic_dataset):
    overrides = "--steps 2 --batch 2 --crop 64 --short-side 64 --stride 48 --set depth=1"
    options = ["--recipe", "cityscapes", *overrides.split(), "--data", synthetic_dataset, "--json"]
    trained = cli("train", "--model", "setr_naive_s", "--out", "run", *options).json
    eval_command = ["eval", "--model", trained["checkpoint"], "--data", synthetic_dataset, "--json"]
    scored = cli(*eval_command).json
    assert (scored["windows"], scored["miou"]) == (
        {"stride": 48, "short_side": 64},
        trained["miou"],
    )
    assert cli(*eval_command, "--whole").json["windows"] is None
