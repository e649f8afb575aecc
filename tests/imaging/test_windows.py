"""Sliding windows, and the choice between windows and stretching."""

from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import EdgesegError, Recipe, Segmenter, Size, Windows, evaluate, train
from edgeseg.data.synthetic.scene import SyntheticScene, write_dataset
from edgeseg.imaging.preprocess import get_size
from edgeseg.imaging.tiler import Tiler
from edgeseg.imaging.windows import FrameFit, measure_stretch_range
from edgeseg.models.checkpoint import read_metadata


def run_windows(infer, input_size, windows, frame):
    fit = FrameFit(input_size, windows)
    return Tiler(infer, fit)(frame, fit.get_extent(get_size(frame)))


def subsample_by_four(image):
    return image[::4, ::4].transpose(2, 0, 1).astype(np.float32)


@given(st.integers(16, 60), st.integers(8, 40), st.integers(16, 32), st.booleans())
def test_windows_do_not_change_output_of_pointwise_model(columns, rows, stride, is_mask):
    frame = np.random.default_rng(0).integers(256, size=(4 * rows, 4 * columns, 3), dtype=np.uint8)
    infer = (lambda image: image[..., 0]) if is_mask else subsample_by_four
    np.testing.assert_allclose(
        run_windows(infer, Size(64, 32), Windows(stride), frame), infer(frame)
    )


def test_overlaps_are_averaged():
    frame = np.zeros((32, 96, 3), np.uint8)
    frame[:, 32] = 10

    def repeat_first_pixel(image):
        return np.full((1, 8, 16), image[0, 0, 0], np.float32)

    merged = run_windows(repeat_first_pixel, Size(64, 32), Windows(32), frame)
    assert merged[0, 0].tolist() == [0] * 8 + [5] * 8 + [10] * 8


@given(st.integers(1, 300), st.integers(20, 300), st.sampled_from([None, 16, 100]))
def test_scaled_frame_keeps_aspect_ratio_and_covers_one_window(width, height, short_side):
    frame = np.zeros((height, max(width, height // 8), 3), np.uint8)
    _, rows, columns = run_windows(
        subsample_by_four, Size(32, 32), Windows(None, short_side), frame
    ).shape
    assert min(rows, columns) >= 8
    assert columns / rows == pytest.approx(max(width, height // 8) / height, rel=0.15)


def test_frame_over_output_limit_is_rejected():
    with pytest.raises(EdgesegError, match="too large for windows"):
        run_windows(subsample_by_four, Size(512, 512), Windows(), np.zeros((1, 9000, 3), np.uint8))


@pytest.fixture(scope="module")
def scenes():
    """Six (image, labels) pairs at the starter's input size."""
    return [SyntheticScene(seed, Size(512, 384)).load() for seed in range(6)]


@pytest.mark.slow
def test_windows_reduce_error_on_large_frame(scenes):
    frame, labels = (
        np.vstack([np.hstack(tiles[:3]), np.hstack(tiles[3:])])
        for tiles in zip(*scenes, strict=True)
    )
    with Segmenter() as stretching, Segmenter(windows=Windows(384)) as sliding:
        assert "in windows of 512x384" in str(sliding)
        result = sliding(frame)
        assert (result.mask != labels).mean() < 0.6 * (stretching(frame).mask != labels).mean()
    assert result.confidence.shape == labels.shape


def test_checkpoint_and_model_file_miou_match_in_windows(
    cli, synthetic_dataset, tiny_checkpoint, tiny_model
):
    options = ["--data", synthetic_dataset, "--stride", 40, "--short-side", 100, "--json"]
    checkpoint_scores, exported_scores = (
        cli("eval", "--model", model, *options).json for model in (tiny_checkpoint, tiny_model)
    )
    assert exported_scores["miou"] == pytest.approx(checkpoint_scores["miou"], abs=0.01)
    assert checkpoint_scores["miou"] != evaluate(tiny_checkpoint, synthetic_dataset).miou
    run_result = cli(
        "run", synthetic_dataset / "images", "--model", tiny_model, "--windows", "--masks", "out"
    )
    assert "in windows of 128x64" in run_result.out
    assert "leave gaps" in cli("run", synthetic_dataset / "images", "--stride", 400).error


@given(st.integers(1, 40), st.integers(1, 40), st.booleans())
def test_padding_of_short_side_is_cropped_from_output(columns, rows, is_mask):
    frame = np.random.default_rng(0).integers(256, size=(4 * rows, 4 * columns, 3), dtype=np.uint8)
    infer = (lambda image: image[..., 0]) if is_mask else subsample_by_four
    actual = Tiler(infer, FrameFit(Size(64, 32)))(frame, get_size(frame))
    np.testing.assert_allclose(actual, infer(frame))


@pytest.mark.parametrize(
    ("input_size", "stretch_range", "frame_size", "expected"),
    [
        ((512, 384), None, (1920, 1080), None),
        ((512, 384), None, (600, 600), None),
        ((512, 512), None, (1920, 1080), None),
        ((512, 384), None, (2000, 500), (886.8, 221.7)),
        ((512, 384), None, (1080, 1920), (332.6, 591.2)),
        ((512, 384), None, (100_000, 1), (4096, 0.04)),
        # Trained on 4:1 frames that were stretched to a square.
        ((512, 512), (4, 4), (2000, 500), None),
        ((512, 512), (4, 4), (8000, 500), (1024, 256)),
    ],
)
def test_default_fit_divides_only_frames_far_from_training_shape(
    input_size, stretch_range, frame_size, expected
):
    metadata = SimpleNamespace(size=Size(*input_size), windows=None, stretch_range=stretch_range)
    actual = FrameFit.resolve(None, metadata).get_extent(Size(*frame_size))
    assert actual == (expected and pytest.approx(expected, abs=0.1))
    assert FrameFit.resolve(False, metadata).get_extent(Size(*frame_size)) is None


def test_stretch_range_ignores_outliers():
    sizes = [Size(400, 300)] * 30 + [Size(600, 300)] * 9 + [Size(9000, 300)]
    assert measure_stretch_range(sizes, Size(512, 384)) == (1, 1.5)


@pytest.mark.parametrize("windows", [None, Windows(short_side=384)])
def test_pixel_aspect_gives_extent_of_displayed_frame(windows):
    metadata = SimpleNamespace(size=Size(128, 64), windows=None, stretch_range=None)
    fit = FrameFit.resolve(windows, metadata)
    assert fit.get_extent(Size(1000, 250), pixel_aspect=2) == fit.get_extent(Size(2000, 250))


@pytest.mark.slow
def test_panorama_is_more_accurate_by_default_than_stretched(scenes):
    frame, labels = map(np.hstack, zip(*scenes[:4], strict=True))
    with Segmenter() as default, Segmenter(windows=False) as stretching:
        result = default(frame)
        assert (result.mask != labels).mean() < 0.8 * (stretching(frame).mask != labels).mean()
    assert result.confidence.shape == labels.shape


def test_batch_mixes_stretched_and_divided_frames(batched_model):
    frames = [
        SyntheticScene(0, Size(*size)).load()[0] for size in [(900, 100), (128, 64), (64, 200)]
    ]
    with Segmenter(batched_model) as segmenter:
        for frame, result in zip(frames, segmenter.batch(frames), strict=True):
            np.testing.assert_array_equal(result.mask, segmenter(frame).mask)


@pytest.mark.slow
def test_model_trained_on_stretched_frames_keeps_stretching_them(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("edgeseg.training.validation._record_int8_configs", lambda *_: None)
    data = write_dataset(Path("wide"), 4, Size(256, 64))
    report = train(tiny_checkpoint, data, "run", Recipe(steps=1, batch=2, size="64x64"))
    metadata = read_metadata(report.checkpoint)
    assert metadata.stretch_range == (4, 4)
    assert FrameFit.resolve(None, metadata).get_extent(Size(256, 64)) is None


def test_checkpoint_and_model_file_accuracy_match_on_panoramas(tiny_checkpoint, tiny_model):
    data = write_dataset(Path("wide"), 4, Size(640, 64))
    # The random model's mIoU is near 0, so an absolute tolerance on it would accept anything.
    expected = pytest.approx(evaluate(tiny_model, data).pixel_accuracy, rel=0.01)
    assert evaluate(tiny_checkpoint, data).pixel_accuracy == expected
    assert evaluate(tiny_checkpoint, data, windows=False).pixel_accuracy != expected


def test_stream_applies_pixel_aspect_of_video(tiny_model):
    frame = SyntheticScene(0, Size(128, 128)).load()[0]
    with av.open("anamorphic.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=128, height=128)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "bgr24")) + stream.encode())
    with Segmenter(tiny_model, windows=True) as segmenter:
        (result,) = segmenter.stream("anamorphic.mp4")
        np.testing.assert_array_equal(result.mask, segmenter(result.image, pixel_aspect=2).mask)
        assert (result.mask != segmenter(result.image).mask).any()
