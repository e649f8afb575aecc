"""Frames, observers, smoothing, sensitivity and the search, each alone."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

from edgeseg import EdgesegError
from edgeseg.calibration import accuracy
from edgeseg.calibration.accuracy import AccuracyEvaluator, UnlabeledFrame
from edgeseg.calibration.calibrate import calibrate_network, get_layer_parameters
from edgeseg.calibration.frames import select_frames
from edgeseg.calibration.layers import Layer
from edgeseg.calibration.observers import BINS, OBSERVERS, Histogram
from edgeseg.calibration.search import search
from edgeseg.calibration.simulation import build_fake_quantized_network
from edgeseg.calibration.smoothing import find_norm_groups
from edgeseg.data.dataset import open_dataset
from edgeseg.data.synthetic.scene import SyntheticScene, write_dataset
from edgeseg.export.rewrites import rewrite_network
from edgeseg.imaging.image_files import write_image
from edgeseg.model_file.metadata import AccuracyResult, Calibration, QuantizationConfig
from edgeseg.models.predictor import Predictor, predict_logits
from edgeseg.progress import ignore_progress
from tests.support import label_exports
from tests.support.networks import build_tiny_network, generate_random_images
from tests.support.videos import write_video

METADATA = build_tiny_network().metadata
FRAMES = [SyntheticScene(seed, METADATA.size).load()[0] for seed in range(8)]


def frames_of(path):
    return select_frames(path, METADATA, ignore_progress)


def test_a_long_video_is_covered_and_its_rare_scene_is_calibrated_on():
    stripes = np.zeros((32, 32, 3), np.uint8)
    stripes[:, :16] = 40
    rare = [stripes[:, ::-1] * np.uint8(level) for level in (3, 4, 5, 6) for _ in range(2)]
    video = [0 * stripes] * 50 + rare + [stripes + np.uint8(level) for level in range(200)]
    frames = frames_of(write_video(Path("long.mp4"), video))
    levels = [frame.mean() for frame in frames.calibration]
    assert (min(levels) < 30, max(levels) > 170) == (True, True)
    assert any(frame[0, -1, 0] > frame[0, 0, 0] for frame in frames.calibration)
    calibrated = {frame.tobytes() for frame in frames.calibration}
    assert min(len(frames.held_out), len(calibrated)) > 12
    assert not calibrated & {frame.image.tobytes() for frame in frames.held_out}


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([np.full((32, 32, 3), (200, 90, 0), np.uint8)] * 9, "9 are blank"),
        (FRAMES[:1] * 20, "19 are identical"),
        (FRAMES[:3], "leaves 3. Give at least 6"),
    ],
)
def test_too_few_blank_or_identical_frames_are_refused(frames, cause):
    for index, frame in enumerate(frames):
        write_image(Path(f"folder/{index}.png"), frame)
    for source in ("folder", write_video(Path("video.mp4"), frames)):
        with pytest.raises(EdgesegError, match=cause):
            frames_of(source)


def test_a_data_set_calibrates_on_training_images_and_judges_on_validation_labels():
    synthetic_dataset = write_dataset(Path("data"), 20, METADATA.size)
    frames = frames_of(synthetic_dataset)
    assert len(frames.calibration) == 17
    assert [s.image_path for s in frames.held_out] == [
        s.image_path for s in open_dataset(synthetic_dataset).get_split("val")
    ]
    others = select_frames(
        synthetic_dataset, replace(METADATA, classes=tuple("abcdefghijk")), ignore_progress
    )
    assert isinstance(others.held_out[0], UnlabeledFrame)
    shutil.copy("data/images/00000.png", "data/images/00019.png")
    assert isinstance(frames_of(synthetic_dataset).held_out[0], UnlabeledFrame)


def test_labels_beside_their_images_judge_too():
    label_exports.export_labelme(Path("export"), label_exports.build_frames(count=20))
    next(Path("export").rglob("*.json")).parent.rename("flat")
    frames = select_frames(
        "flat", replace(METADATA, classes=label_exports.CLASSES), ignore_progress
    )
    assert [sample.image_path for sample in frames.held_out] == [
        sample.image_path for sample in open_dataset("flat").get_split("val")
    ]


@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_keeps_the_bulk_and_only_minmax_follows_a_stray_value(observer):
    values = torch.randn(2_000_000, generator=torch.manual_seed(0))
    values[0] = 20
    histogram = Histogram(20)
    for part in values.chunk(10):
        histogram.add(part)
    assert (len(histogram.counts), histogram.counts.sum()) == (BINS, len(values))
    found = histogram.range(observer)
    assert found == 20 if observer == "minmax" else 3 < found < 8
    assert Histogram(0).range(observer) >= 0


@pytest.mark.parametrize("architecture", ["sasformer_b0", "setr_naive_s", "setr_mla_s"])
def test_smoothing_changes_no_logit(architecture):
    rewritten, random = rewrite_network(build_tiny_network(architecture)), np.random.default_rng(0)
    widths = {
        name: len(rewritten.get_submodule(name).weight) for name in find_norm_groups(rewritten)
    }
    exponents = {name: random.integers(8, size=width).tolist() for name, width in widths.items()}
    images = generate_random_images(rewritten.metadata.size)
    assert len(widths) > 2
    torch.testing.assert_close(
        build_fake_quantized_network(rewritten, exponents, {})(images), rewritten(images)
    )


def divergence(network, rewritten):
    logs = [
        torch.from_numpy(np.stack([predict_logits(each, frame) for frame in FRAMES])).log_softmax(1)
        for each in (rewritten, network)
    ]
    return (logs[0].exp() * (logs[0] - logs[1])).sum(1).mean().item()


def test_smoothing_and_bias_correction_each_gain_and_sensitivity_predicts_the_rest():
    network = build_tiny_network("setr_naive_s", depth=2)
    # As in DINOv2: two channels of the tokens dwarf the rest, and each norm makes up for it.
    network.encoder.positions.table.data[..., :2] += torch.tensor([500, -500])
    for norm in network.modules():
        if isinstance(norm, torch.nn.LayerNorm):
            norm.weight.data[:2] /= 16
            norm.weight.data[2:] *= 16
    rewritten = rewrite_network(network)
    found = calibrate_network(rewritten, FRAMES)
    best = divergence(
        build_fake_quantized_network(rewritten, found.smoothing, get_layer_parameters(found)),
        rewritten,
    )
    uncorrected = get_layer_parameters(structs.replace(found, bias_corrections={}))
    assert (
        divergence(build_fake_quantized_network(rewritten, found.smoothing, uncorrected), rewritten)
        > 1.1 * best
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgeseg.calibration.calibrate.find_norm_groups", lambda _: {})
        plain = calibrate_network(rewritten, FRAMES)
    assert (
        divergence(
            build_fake_quantized_network(rewritten, {}, get_layer_parameters(plain)), rewritten
        )
        > 3 * best
    )
    assert sum(found.sensitivities.values()) == pytest.approx(best, rel=0.6)


def test_a_lost_class_is_not_excused_by_the_mean(synthetic_dataset):
    network, samples = build_tiny_network(), open_dataset(synthetic_dataset).get_split("train")
    judge, predict = AccuracyEvaluator(network, samples), Predictor(network)
    same = judge(predict, "")
    assert (same.drop, same.class_drop, max(same.mismatch_fractions)) == (0, 0, 0)
    before = dict.fromkeys(map(str, range(100)), 50.0)
    verdict = AccuracyResult(1, True, 50, 49.9, before, before | {"7": 40}, "7", [])
    assert verdict.drop < 0.5
    assert not verdict.is_within_tolerance(0.5)


def test_a_class_of_a_few_hundred_pixels_is_watched_too(synthetic_dataset, monkeypatch):
    samples = open_dataset(synthetic_dataset).get_split("train")
    truth = {sample.load()[0].tobytes(): sample.load()[1].clip(0) for sample in samples}
    monkeypatch.setattr(
        accuracy,
        "Predictor",
        lambda *_: SimpleNamespace(predict_mask=lambda image: truth[image.tobytes()]),
    )
    judge = AccuracyEvaluator(build_tiny_network(), samples)
    counts = np.bincount(np.ravel(list(truth.values())))
    rare = int(np.where(counts > 100, counts, 10**9).argmin())
    assert counts[rare] < 1000
    verdict = judge(
        SimpleNamespace(
            predict_mask=lambda image: np.where((mask := truth[image.tobytes()]) == rare, 0, mask)
        ),
        "",
    )
    assert (verdict.worst_class, verdict.class_drop) == (METADATA.classes[rare], 100)


def test_blocks_that_the_decoder_never_reads_are_no_obstacle():
    found = calibrate_network(
        rewrite_network(build_tiny_network("setr_naive_s", depth=2, layer=0)), FRAMES[:2]
    )
    assert found.sensitivities["encoder.blocks.1.ffn.expand"] == 0


def test_without_labels_a_changed_sure_pixel_costs_more_than_an_unsure_one():
    network = build_tiny_network()
    network.decoder.classifier.weight.data *= 5
    predict = Predictor(network)
    judge = AccuracyEvaluator(network, [UnlabeledFrame("", frame) for frame in FRAMES])

    def spoil(keep_sure):
        def changed(frame):
            logits = torch.from_numpy(predict_logits(network, frame))[None]
            odds, order = torch.nn.functional.interpolate(logits, frame.shape[:2], mode="bilinear")[
                0
            ].topk(2, 0)
            margin = (odds[0] - odds[1]) * (1 if keep_sure else -1)
            return torch.where(margin < margin.quantile(0.05), order[1], order[0]).numpy()

        return judge(SimpleNamespace(predict_mask=changed), "")

    assert judge(predict, "").drop == pytest.approx(0, abs=0.01)
    assert spoil(False).drop > 5 * abs(spoil(True).drop)


@given(st.integers(0, 30))
def test_the_search_returns_exactly_the_fewest_most_sensitive_layers(needed):
    names = [f"layer{index}" for index in range(30)]
    sensitivities = {name: float(index) for index, name in enumerate(names)}
    start = QuantizationConfig(
        "", "", Calibration({}, dict.fromkeys(names, 1.0), {}, {}, sensitivities, 1)
    )
    trials = []

    def judge(plan):
        trials.append(plan)
        miou = 50 if len(plan.fp16_layers) >= needed else 40
        return AccuracyResult(1, True, 50, miou, {"a": 50}, {"a": 50}, "a", [])

    plan = search(start, {name: Layer(1, True, name) for name in names}, judge, 0.5)
    assert plan.fp16_layers == tuple(names[::-1][: min(needed, 24)])
    assert plan.accuracy.is_within_tolerance(0.5) == (needed <= 24)
    assert len(trials) <= 10
