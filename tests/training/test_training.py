import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from edgeseg import EdgesegError, Recipe, train
from edgeseg.data.labels.masks import IGNORE
from edgeseg.distributed import DistributedContext
from edgeseg.evaluation.metrics import IouAccumulator
from edgeseg.imaging.image_files import read_image
from edgeseg.models.checkpoint import load_checkpoint
from edgeseg.models.network import select_device
from edgeseg.training.loss import compute_segmentation_loss
from tests.support.networks import NARROW_SASFORMER, make_quick_recipe
from tests.support.paths import RELEASED


@pytest.mark.slow
def test_train_eval_export_and_run_commands_agree(cli, synthetic_dataset):
    options = ["--model", "sasformer_b0", "--data", synthetic_dataset, "--out", "run", "--json"]
    # Without the block in the last stage, 60 steps are too few: Sky then scores 48.
    shallow = ["--set", "depths=1,0,0,1", "--set", "blocks=1"]
    trained = cli("train", *options, "--steps", 60, "--batch", 4, *shallow).json
    checkpoint = trained["checkpoint"]
    scored = cli("eval", "--model", checkpoint, "--data", synthetic_dataset, "--json").json
    assert trained["steps"] == 60
    assert scored["miou"] == pytest.approx(trained["miou"])
    assert scored["per_class"]["Road"] > 60
    assert scored["per_class"]["Sky"] > 50
    assert str(synthetic_dataset).encode() not in Path(checkpoint).read_bytes()

    exported = cli("export", "--model", checkpoint, "--int8", "--json").json
    assert exported["int8"]["source"] == "the ranges in the checkpoint"
    rescored = cli("eval", "--model", exported["path"], "--data", synthetic_dataset, "--json").json
    # A class that the two val images lack enters the mIoU, as 0, once a single pixel predicts it.
    # That moves the mIoU by an eighth, so the mean is over the classes that both models score.
    ious = [(iou, rescored["per_class"][name]) for name, iou in scored["per_class"].items()]
    fp32_miou, int8_miou = np.mean([pair for pair in ious if None not in pair], 0)
    assert int8_miou == pytest.approx(fp32_miou, abs=0.5)
    run_report = cli("run", synthetic_dataset / "images", "--masks", "masks", "--json").json
    assert (run_report["model"], run_report["frames"]) == (exported["path"], 14)

    assert "already holds a run" in cli("train", *options).error


@pytest.mark.slow
def test_same_seed_gives_identical_checkpoints(synthetic_dataset):
    recipe = make_quick_recipe(steps=2, synthetic=0.5, seed=7, model=NARROW_SASFORMER)
    first, second = (
        train("sasformer_b0", synthetic_dataset, out, recipe).checkpoint for out in "ab"
    )
    assert first.read_bytes() == second.read_bytes()
    assert load_checkpoint(first).metadata.size == (128, 64)


@pytest.mark.usefixtures("skip_int8_search")
def test_minutes_limit_stops_run(synthetic_dataset):
    report = train("sasformer_b0", synthetic_dataset, "run", make_quick_recipe(minutes=1e-6))
    assert report.steps == 1
    assert report.checkpoint.exists()


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_divergence_error_names_overflowed_layer(synthetic_dataset, precision):
    recipe = make_quick_recipe(steps=20, learning_rate=1e20, precision=precision)
    with pytest.raises(EdgesegError, match=r"diverged at step \d+: the layer \S+ overflowed"):
        train("sasformer_b0", synthetic_dataset, "run", recipe)
    assert not Path("run/best.safetensors").exists()
    with pytest.raises(EdgesegError, match="diverged at step 1: the logits"):
        train(
            "sasformer_b0", synthetic_dataset, "run", make_quick_recipe(steps=1, learning_rate=1e20)
        )


@pytest.mark.slow
@pytest.mark.usefixtures("skip_int8_search")
def test_mixed_precision_loss_is_close_to_fp32(synthetic_dataset):
    losses = {}
    for precision in ("fp32", "bf16", "fp16"):
        recipe = make_quick_recipe(
            steps=3, size="64x64", precision=precision, model=NARROW_SASFORMER
        )
        train("sasformer_b0", synthetic_dataset, precision, recipe)
        losses[precision] = json.loads(Path(precision, "history.json").read_text())[-1]["loss"]
    for precision in ("bf16", "fp16"):
        assert losses[precision] == pytest.approx(losses["fp32"], rel=0.1)
        assert losses[precision] != losses["fp32"]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_int8_search")
def test_run_writes_checkpoints_history_events_and_predictions(synthetic_dataset):
    report = train(
        "sasformer_b0",
        synthetic_dataset,
        "run",
        make_quick_recipe(steps=5, validate_every=2, model=NARROW_SASFORMER),
    )
    history = json.loads(Path("run/history.json").read_text())
    assert [record["step"] for record in history] == [2, 4, 5]
    assert report.miou == max(record["miou"] for record in history)
    assert (
        load_checkpoint("run/last.safetensors").metadata.scores["val"]["miou"]
        == history[-1]["miou"]
    )
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4, 5]
    assert events.Scalars("val/miou")[-1].value == pytest.approx(history[-1]["miou"])
    assert events.Images("val/predictions")
    assert read_image(Path("run/predictions.png")).shape == (2 * 192, 3 * 384, 3)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.usefixtures("skip_int8_search")
def test_full_disk_under_tensorboard_warns_once_and_keeps_checkpoints(
    synthetic_dataset, monkeypatch, caplog
):
    open_path = Path.open

    def open_full_disk(path, *arguments, **keywords):
        if "tfevents" in path.name:
            return open_path(Path("/dev/full"), "wb")
        return open_path(path, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", open_full_disk)
    checkpoint = RELEASED / "2" / "segformer.safetensors"
    report = train(checkpoint, synthetic_dataset, "run", make_quick_recipe(steps=2, model={}))
    assert caplog.text.count("No space left on device. Training continues") == 1
    assert load_checkpoint(report.checkpoint).metadata.scores["val"]["miou"] == report.miou


def test_select_device_reports_unusable_gpu(monkeypatch):
    def raise_cuda_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging...")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(EdgesegError, match=r"no kernel image is available\).*CUDA_VISIBLE_DEVICES"):
        select_device()


@pytest.mark.usefixtures("skip_int8_search")
def test_resume_rejects_different_initial_weights(synthetic_dataset, tiny_checkpoint):
    tuned = train(tiny_checkpoint, synthetic_dataset, "run", Recipe(steps=1, batch=2)).checkpoint
    with pytest.raises(EdgesegError, match="network differs from"):
        train(tuned, synthetic_dataset, "run", Recipe(steps=1, batch=2), resume=True)


@pytest.mark.usefixtures("skip_int8_search")
def test_fine_tuning_keeps_classifier_rows_of_matching_classes(synthetic_dataset, tiny_checkpoint):
    names = shutil.copytree(synthetic_dataset, Path("data")) / "classes.txt"
    names.write_text("\n".join(["Road", *(f"new {n}" for n in range(11))]))
    recipe = Recipe(steps=1, batch=2, learning_rate=1e-9, freeze_encoder=True)
    tuned = load_checkpoint(train(tiny_checkpoint, "data", "run", recipe).checkpoint)
    original = load_checkpoint(tiny_checkpoint)
    torch.testing.assert_close(
        tuned.encoder.state_dict(), original.encoder.state_dict(), rtol=0, atol=0
    )
    assert len(tuned.decoder.classifier.weight) == 12
    torch.testing.assert_close(
        tuned.decoder.classifier.weight[0], original.decoder.classifier.weight[3]
    )


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        (["--steps", 1, "--minutes", 1], "not both"),
        (["--steps", 0], "steps cannot be 0"),
        (["--size", "100x100"], "nearest size is 128x128"),
        (["--optimiser", "lion"], "'muon', 'adamw' or 'sgd'"),
        (["--stride", 300], "would leave gaps"),
        (["--qat"], "fine-tunes a trained model"),
        (["--freeze-encoder"], "needs weights"),
        (["--recipe", "voc"], "ade20k or cityscapes"),
        (["--data", "gone"], "does not exist"),
        (["--model", "unet"], "not an architecture"),
    ],
)
def test_invalid_settings_fail_before_any_output(cli, synthetic_dataset, options, expected_message):
    base = ["--model", "sasformer_b0", "--data", synthetic_dataset, "--out", "run"]
    assert expected_message in cli("train", *base, *options).error
    assert not Path("run").exists()


@pytest.mark.slow
def test_eval_rejects_different_classes_and_missing_split(cli, synthetic_dataset, tiny_model):
    names = shutil.copytree(synthetic_dataset, Path("data")) / "classes.txt"
    names.write_text(names.read_text().replace("Road", "Floor"))
    assert "Class 3 is 'Road'" in cli("eval", "--model", tiny_model, "--data", "data").error
    assert (
        "no 'test' split" in cli("eval", "--model", "x", "--data", "data", "--split", "test").error
    )


def test_iou_matches_hand_computed_values():
    accumulator = IouAccumulator("abc")
    accumulator.update(np.array([[0, 0, 1, 1, 2]]), np.array([[0, 1, 1, 1, IGNORE]]))
    scores = accumulator.compute_metrics()
    assert scores.per_class == {"a": 50, "b": pytest.approx(200 / 3), "c": None}
    assert (scores.miou, scores.pixel_accuracy) == (pytest.approx(175 / 3), 75)


@given(st.integers(0, 1000), st.integers(1, 9))
def test_metrics_are_independent_of_image_boundaries(seed, split_row):
    predicted, labels = np.random.default_rng(seed).integers(4, size=(2, 10, 10))
    whole, parts = IouAccumulator("abcd"), IouAccumulator("abcd")
    whole.update(predicted, labels - 1)
    parts.update(predicted[:split_row], labels[:split_row] - 1)
    parts.update(predicted[split_row:], labels[split_row:] - 1)
    assert whole.compute_metrics().per_class == parts.compute_metrics().per_class


def test_soft_iou_loss_is_one_minus_miou_for_one_hot_predictions():
    predicted, labels = np.random.default_rng(0).integers(3, size=(2, 1, 5, 5))
    labels[0, 0] = IGNORE
    accumulator = IouAccumulator("abc")
    accumulator.update(predicted[0], labels[0])
    logits = 50.0 * torch.eye(3)[predicted].permute(0, 3, 1, 2)
    other_arguments = torch.tensor(labels), torch.ones(3), DistributedContext()
    iou_loss = compute_segmentation_loss([logits], *other_arguments, 1) - compute_segmentation_loss(
        [logits], *other_arguments
    )
    assert iou_loss.item() == pytest.approx(1 - accumulator.compute_metrics().miou / 100, abs=1e-4)


def test_loss_is_zero_without_labelled_pixels():
    labels = torch.full((1, 8, 8), IGNORE)
    assert (
        compute_segmentation_loss(
            [torch.randn(1, 3, 2, 2)], labels, torch.ones(3), DistributedContext(), 1
        )
        == 0
    )


def test_evaluate_imports_without_pytorch():
    code = "import sys; from edgeseg import evaluate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
