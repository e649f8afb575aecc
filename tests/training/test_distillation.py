"""Fitting a teacher, caching its targets, and training a student on them."""

import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import EdgesegError, Size, evaluate, train
from edgeseg.data.augmentation import AUGMENTATIONS, sample_random_crop
from edgeseg.data.dataset import open_dataset
from edgeseg.data.labels.masks import IGNORE
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.distributed import DistributedContext
from edgeseg.imaging.image_files import write_image
from edgeseg.progress import ignore_progress
from edgeseg.training import trainer
from edgeseg.training.crops import CropDataset
from edgeseg.training.distillation import teacher, teacher_fitting
from edgeseg.training.distillation.preparation import select_class_balanced_indices
from edgeseg.training.distillation.student import compute_distillation_loss
from edgeseg.training.distillation.targets import (
    FEATURE_CHANNELS,
    TARGET_STRIDE,
    DistillationDataset,
    crop_teacher_targets,
)
from edgeseg.training.distillation.teacher_cache import CachedTeacher
from tests.support.networks import NARROW_SASFORMER, make_quick_recipe


@pytest.fixture
def encoded_frames(monkeypatch, empty_cache, skip_int8_search):
    """Records the frames that the teacher encodes, and shortens its fit to a few steps."""
    frames, encode = [], teacher.Teacher.encode_image
    monkeypatch.setattr(
        teacher.Teacher, "encode_image", lambda t, i: frames.append(i) or encode(t, i)
    )
    monkeypatch.setattr(teacher_fitting, "MIN_STEPS", 1)
    monkeypatch.setattr(teacher_fitting, "CROPS_PER_IMAGE", 1)
    return frames


@pytest.mark.slow
@pytest.mark.usefixtures("skip_int8_search")
def test_teacher_is_fitted_saved_and_scored(cli, synthetic_dataset, tiny_vit, clip):
    shallow = ["--set", "depths=1,0,0,0", "--set", "blocks=1", "--steps", 2, "--batch", 2]
    options = [
        "--teacher",
        tiny_vit,
        "--unlabelled",
        clip,
        "--data",
        synthetic_dataset,
        "--out",
        "run",
    ]
    result = cli("train", "--model", "sasformer_b0", *shallow, *options, "--json")
    assert "Using 3 of 12 unlabelled frames" in result.err
    scores = evaluate("run/teacher.safetensors", synthetic_dataset)
    assert scores.per_class["Road"] > 50
    assert result.json["teacher_miou"] == pytest.approx(scores.miou, abs=1)
    assert str(tiny_vit) not in Path("run/run.json").read_text()


@pytest.mark.slow
def test_teacher_cache_is_reused_until_label_changes(synthetic_dataset, tiny_vit, encoded_frames):
    data = shutil.copytree(synthetic_dataset, Path("data"))

    def run(out):
        encoded_frames.clear()
        report = train(
            "sasformer_b0",
            data,
            out,
            make_quick_recipe(steps=2, model=NARROW_SASFORMER),
            teacher=tiny_vit,
        )
        return report.checkpoint.read_bytes(), len(encoded_frames)

    first, count = run("first")
    assert count == 14
    assert run("second") == (first, 0)
    next(Path(".cache").glob("edgeseg/*/*/*-*")).write_bytes(b"cut short")
    assert run("third") == (first, 1)
    write_image(
        data / "masks" / "00000.png",
        np.fliplr(SyntheticScene(0, Size(128, 64)).load()[1]).astype(np.uint8),
    )
    assert run("fourth")[1] == 14


@pytest.mark.slow
def test_teacher_cache_evicts_least_recently_used_targets(
    synthetic_dataset, tiny_vit, encoded_frames
):
    dataset = open_dataset(synthetic_dataset)
    fitted = teacher.Teacher(tiny_vit, dataset, (128, 64), has_flips=True)
    cached = CachedTeacher(fitted, dataset.get_split("train")[:1], torch.ones(11), ignore_progress)
    first, second, third = (np.full((64, 128, 3), value, np.uint8) for value in (0, 100, 200))
    for image in (first, second, third, first):
        time.sleep(0.02)  # File times have the resolution of the kernel's tick.
        assert cached.get_targets(image).shape == fitted.target_shape
    cached.evict_targets(2)
    assert len(list(Path(".cache").glob("edgeseg/*/*/decoder"))) == 1
    encoded_frames.clear()
    for image in (first, second, third):
        cached.get_targets(image)
    assert [frame[0, 0, 0] for frame in encoded_frames] == [100]


@pytest.mark.slow
def test_run_works_without_cache_and_resume_requires_same_teacher(
    synthetic_dataset, tiny_vit, encoded_frames, clip, monkeypatch
):
    Path("file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("file").resolve()))
    arguments = "sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1)
    report = train(*arguments, teacher=tiny_vit)
    assert train(*arguments, teacher=tiny_vit, resume=True) == report
    with pytest.raises(EdgesegError, match="teacher differs from"):
        train(*arguments, resume=True)
    with pytest.raises(EdgesegError, match="unlabelled differs from"):
        train(*arguments, teacher=tiny_vit, unlabelled=clip, resume=True)


@pytest.mark.slow
def test_resume_needs_neither_teacher_nor_recordings(
    synthetic_dataset, tiny_vit, encoded_frames, clip, monkeypatch
):
    copies = {
        "teacher": shutil.copytree(tiny_vit, "./vit"),
        "unlabelled": shutil.copy(clip, "c.mp4"),
    }
    recipe, validate = (
        make_quick_recipe(steps=3, validate_every=1, insets=1, model=NARROW_SASFORMER),
        trainer.validate,
    )
    uninterrupted = train("sasformer_b0", synthetic_dataset, "uninterrupted", recipe, **copies)

    def validate_or_exit(loop, *others):
        return validate(loop, *others) if loop.step.number < 2 else sys.exit()

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(trainer, "validate", validate_or_exit)
        train("sasformer_b0", synthetic_dataset, "run", recipe, **copies)
    shutil.rmtree("vit")
    Path("c.mp4").unlink()
    resumed = train("sasformer_b0", synthetic_dataset, "run", recipe, **copies, resume=True)
    assert resumed.teacher_miou == uninterrupted.teacher_miou
    assert (
        Path("run/last.safetensors").read_bytes()
        == Path("uninterrupted/last.safetensors").read_bytes()
    )
    assert not list(Path("run").glob("resume.*"))


@pytest.mark.slow
def test_flip_sensitive_class_disables_teacher_and_student_flips(
    synthetic_dataset, tiny_vit, encoded_frames, monkeypatch
):
    names = shutil.copytree(synthetic_dataset, Path("data")) / "classes.txt"
    names.write_text(names.read_text().replace("Road", "left lane"))
    flips, sample_crop = set(), teacher_fitting._sample_crop
    monkeypatch.setattr(
        teacher_fitting, "_sample_crop", lambda *a: flips.add(a[2]) or sample_crop(*a)
    )
    train("sasformer_b0", "data", "run", make_quick_recipe(steps=1), teacher=tiny_vit)
    assert flips == {False}
    assert '"flip": false' in Path("run/run.json").read_text()


@pytest.mark.slow
def test_setr_student_trains(synthetic_dataset, tiny_vit, encoded_frames):
    recipe = make_quick_recipe(
        steps=1, model={"depth": 1, "width": 64, "heads": 1, "ffn_width": 64}
    )
    assert train("setr_naive_s", synthetic_dataset, "run", recipe, teacher=tiny_vit).steps == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--unlabelled", "empty"], "need a teacher"),
        (["--teacher", "resnet"], "give it as --encoder"),
        (["--teacher", "VIT", "--qat"], "takes no teacher"),
        (["--teacher", "VIT", "--unlabelled", "gone.mp4"], "gone.mp4 does not exist"),
        (["--teacher", "VIT", "--unlabelled", "empty"], "holds no videos"),
        (["--teacher", "VIT", "--unlabelled", ""], "an empty string"),
        (["--teacher", "VIT", "--unlabelled", "resnet/config.json"], "not a video"),
    ],
)
def test_invalid_teacher_options_fail_before_any_output(
    cli, synthetic_dataset, tiny_vit, options, expected_message
):
    Path("empty").mkdir()
    transformers.ResNetConfig().save_pretrained("resnet")
    options = [tiny_vit if option == "VIT" else option for option in options]
    base = ["--model", "sasformer_b0", "--data", synthetic_dataset, "--out", "run"]
    assert expected_message in cli("train", *base, *options).error
    assert not Path("run").exists()


@given(st.integers(0, 1000), st.integers(8, 60))
def test_class_balanced_indices_cover_every_class(seed, count):
    rng = np.random.default_rng(seed)
    pixel_counts = rng.integers(1, 99, (50, 4)) * (rng.random((50, 4)) < (1, 0.5, 0.03, 0))
    indices = select_class_balanced_indices(pixel_counts, count)
    assert len(set(indices)) == len(indices) == min(count, 50)
    assert (pixel_counts[indices].any(0) == pixel_counts.any(0)).all()


@given(st.integers(0, 1000))
def test_crop_teacher_targets_aligns_with_image_crop(seed):
    """The labels hold each pixel's x or y coordinate, and the targets hold each cell's center."""
    image, frame, crop = np.zeros((90, 160, 3), np.uint8), Size(160, 90), Size(64, 48)
    targets = np.stack(np.meshgrid(np.arange(4.5, 160, 10), np.arange(4.5, 90, 10)))
    for axis, coordinates in enumerate(np.meshgrid(np.arange(160), np.arange(90))):
        _, labels, affine_matrix = sample_random_crop(
            image,
            coordinates.astype(np.int16),
            (96, 54),
            crop,
            AUGMENTATIONS["camera"],
            np.random.default_rng(seed),
        )
        cropped = crop_teacher_targets(targets.astype(np.float16), frame, affine_matrix, crop)
        cells = labels.reshape(6, TARGET_STRIDE, 8, TARGET_STRIDE).swapaxes(1, 2).reshape(6, 8, -1)
        centers, is_inside = cells.mean(-1), (cells != IGNORE).all(-1)
        inner = is_inside & (centers > 5) & (centers < frame[axis] - 6)
        np.testing.assert_allclose(cropped[axis][inner], centers[inner], atol=0.5)
        assert cropped[-1][is_inside].all()
        assert not cropped[-1][(cells == IGNORE).all(-1)].any()


def test_insets_keep_teacher_targets_aligned_with_labels():
    class UniformSample:
        def __init__(self, label):
            self.label = label

        def load(self):
            return np.zeros((256, 256, 3), np.uint8), np.full((256, 256), self.label, np.int16)

    def make_targets(label):
        return np.full((2 + FEATURE_CHANNELS, 4, 4), label, np.float16)

    distillation_data = DistillationDataset(
        [UniformSample(IGNORE)], {0: make_targets(0), 1: make_targets(1)}, [make_targets(IGNORE)]
    )
    recipe, pixel_counts = make_quick_recipe(insets=1), np.eye(2, dtype=int)
    crops = CropDataset(
        [UniformSample(0), UniformSample(1)],
        pixel_counts,
        Size(256, 256),
        Size(64, 64),
        recipe,
        distillation_data,
    )
    mixtures = set()
    for crop in map(crops.__getitem__, range(40)):
        labels = crop.labels[4::TARGET_STRIDE, 4::TARGET_STRIDE]
        is_valid = crop.teacher_targets[-1] == 1
        assert (crop.teacher_targets[0].round() == labels)[is_valid].mean() > 0.95
        mixtures.add(frozenset(labels[is_valid].tolist()))
    assert {frozenset({0, 1}), frozenset({IGNORE, 0})} <= mixtures


def test_distillation_loss_is_zero_for_exact_match_and_invalid_cells():
    logits, features = torch.randn(2, 3, 4, 4), torch.randn(2, FEATURE_CHANNELS, 4, 4)

    def compute_loss(student_logits, student_features, validity):
        targets = torch.cat([logits, features, torch.full((2, 1, 4, 4), validity)], 1)
        return compute_distillation_loss(
            student_logits, student_features, targets, torch.ones(3), DistributedContext()
        ).item()

    assert compute_loss(logits, features, 1.0) == pytest.approx(0, abs=1e-6)
    assert compute_loss(-logits, -features, 0.0) == 0
    assert compute_loss(-logits, features, 1.0) > 0.1
    assert compute_loss(logits, -features, 1.0) > 0.1
