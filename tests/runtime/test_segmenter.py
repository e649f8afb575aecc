import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import cv2
import numpy as np
import onnx
import pytest

from edgeseg import EdgesegError, Segmenter, Size, starter
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import BackendUnavailableError
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.preprocess import preprocess_frame
from edgeseg.runtime.backends.registry import BACKENDS
from edgeseg.runtime.postprocess import compute_mask


def make_frame(seed=0, size=(160, 120)):
    return SyntheticScene(seed, Size(*size)).load()[0]


@pytest.fixture(scope="module", params=["openvino", "onnxruntime"])
def segment(request, tiny_model):
    with Segmenter(tiny_model, request.param) as segmenter:
        assert (segmenter.backend, segmenter.precision) == (request.param, "fp32")
        yield segmenter


@pytest.mark.slow
def test_strided_read_only_frame_matches_contiguous_copy(segment):
    view = make_frame(size=(256, 128))[::-2, ::2, ::-1]
    view.flags.writeable = False
    np.testing.assert_array_equal(segment(view).mask, segment(view.copy()).mask)


@pytest.mark.slow
def test_results_are_independent_across_calls_and_threads(segment):
    frames = [make_frame(seed) for seed in range(6)]
    expected = [segment(image).confidence for image in frames]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(segment, frames * 5))
    np.testing.assert_array_equal([result.confidence for result in results], expected * 5)


@pytest.mark.parametrize(
    ("invalid_frame", "message"),
    [
        (None, "is None"),
        ("street.jpg", "NumPy array, not str"),
        (np.zeros((4, 4, 3), np.int64), "not int64"),
        (np.full((4, 4, 3), 255.0), "float64 values from 255 to 255, .* input_range="),
        (np.zeros((4, 4), np.uint8), r"not \(4, 4\)"),
        (np.zeros((3, 8, 8), np.uint8), r"not \(3, 8, 8\)"),
        (np.zeros((0, 8, 3), np.uint8), r"not \(0, 8, 3\)"),
        (np.broadcast_to(np.uint8(0), (20000, 20000, 3)), "past the limit"),
    ],
)
@pytest.mark.slow
def test_invalid_frame_raises_error(segment, invalid_frame, message):
    with pytest.raises(EdgesegError, match=message):
        segment(invalid_frame)


def test_nonfinite_logits_raise_error():
    with pytest.raises(EdgesegError, match="NaN or infinity"):
        compute_mask(np.array([[[0]], [[np.nan]]], np.float32), Size(4, 4))


@pytest.mark.slow
def test_closed_segmenter_raises_error(tiny_model):
    with Segmenter(tiny_model) as segmenter:
        segmenter.close()
    with pytest.raises(EdgesegError, match="is closed"):
        segmenter(make_frame())


@pytest.mark.slow
def test_only_auto_skips_an_unavailable_backend(tiny_model, monkeypatch):
    def open_unavailable_backend(*_):
        raise BackendUnavailableError("not here")

    for name in ("tensorrt", "onnxruntime-cuda", "openvino"):
        monkeypatch.setitem(BACKENDS, name, BACKENDS[name]._replace(open=open_unavailable_backend))
    assert Segmenter(tiny_model).backend == "onnxruntime"
    with pytest.raises(EdgesegError, match="tensorrt cannot be used: not here"):
        Segmenter(tiny_model, "tensorrt")
    with pytest.raises(EdgesegError, match="not a back end"):
        Segmenter(tiny_model, "trt")


def remove_metadata(content):
    proto = onnx.load_model_from_string(content)
    del proto.metadata_props[:]
    return proto.SerializeToString()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[: len(content) // 2], "is corrupt"),
        (lambda content: content[:1_000_000] + bytes(64) + content[1_000_064:], "is corrupt"),
        (remove_metadata, "no edgeseg metadata"),
    ],
)
@pytest.mark.slow
def test_corrupt_model_file_is_rejected(cli, tiny_model, clip, corrupt, message):
    Path("bad.onnx").write_bytes(corrupt(tiny_model.read_bytes()))
    assert message in cli("run", clip, "--model", "bad.onnx").error


@pytest.mark.slow
def test_run_with_checkpoint_suggests_export(cli, clip):
    assert "edgeseg export --model" in cli("run", clip, "--model", starter.CHECKPOINT).error


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
@pytest.mark.slow
def test_run_imports_neither_pytorch_nor_telemetry(clip, backend, tmp_path):
    program = f"""
import os, sys
sys.modules.update(dict.fromkeys(["torch", "onnxscript", "onnx_ir", "safetensors"]))
import edgeseg
assert edgeseg.run(edgeseg.Segmenter(backend="{backend}"), sys.argv[1]).frames == 12
assert "openvino_telemetry" not in sys.modules
assert "onnxruntime" not in sys.modules or os.environ["ORT_DISABLE_TELEMETRY"] == "1"
"""
    home = tmp_path / "home"
    home.mkdir()
    subprocess.run([sys.executable, "-c", program, clip], check=True, env={"HOME": str(home)})
    assert {*home.glob("*"), *home.glob("*/*")} <= {home / ".cache", home / ".cache" / "edgeseg"}


def convert_to_yuyv(frame):
    """OpenCV 4.8 has no conversion from BGR to YUYV."""
    reformatted = av.VideoFrame.from_ndarray(frame, "bgr24").reformat(format="yuyv422")
    return reformatted.to_ndarray()


@pytest.mark.parametrize(
    ("colour", "convert"),
    [
        ("rgb", lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)),
        ("bgra", lambda frame: cv2.cvtColor(frame, cv2.COLOR_BGR2BGRA)),
        ("yuyv", convert_to_yuyv),
    ],
)
@pytest.mark.slow
def test_other_pixel_formats_match_bgr_mask(tiny_model, colour, convert):
    frame = SyntheticScene(0, Size(256, 128)).load()[0]
    with Segmenter(tiny_model) as bgr_segmenter, Segmenter(tiny_model, colour=colour) as segmenter:
        assert (segmenter(convert(frame)).mask == bgr_segmenter(frame).mask).mean() > 0.97
        with pytest.raises(EdgesegError, match=colour.upper()):
            segmenter(frame[..., 0])


@pytest.mark.slow
def test_map_batches_frames_from_a_reused_buffer(batched_model):
    def generate_camera_frames():
        for frame in frames:
            buffer[:] = frame
            yield buffer
        raise OSError("unplugged")

    frames = [SyntheticScene(seed, Size(128, 64)).load()[0] for seed in range(5)]
    buffer = frames[0].copy()
    with Segmenter(batched_model) as segment:
        results = segment.map(generate_camera_frames())
        for frame in frames:
            assert (next(results).mask == segment(frame).mask).mean() > 0.999
        with pytest.raises(OSError, match="unplugged"):
            next(results)


@pytest.mark.parametrize("colour", ["bgr", "rgba", "grey", "bayer_rggb"])
@pytest.mark.slow
def test_10_bit_frame_with_input_range_matches_8_bit_frame(tiny_model, colour):
    shape = {"bgr": (64, 128, 3), "rgba": (64, 128, 4)}.get(colour, (64, 128))
    frame = np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)
    frame_10_bit = frame.astype(np.uint16) * 4
    with Segmenter(tiny_model, colour=colour) as segment:
        expected = segment(frame)
        with pytest.raises(EdgesegError, match="input_range="):
            segment(frame_10_bit)
    with Segmenter(tiny_model, colour=colour, input_range=(0, 1020)) as segment:
        actual = segment(frame_10_bit)
    np.testing.assert_array_equal(actual.mask, expected.mask)
    np.testing.assert_array_equal(actual.overlay(frame_10_bit), expected.overlay(frame))


def test_shrinking_4k_frame_averages_sensor_noise():
    noise = np.random.default_rng(0).integers(108, 149, (2160, 3840, 3), dtype=np.uint8)
    actual = preprocess_frame(noise, Size(512, 384))
    assert actual.mean() == pytest.approx(128, abs=0.5)
    assert actual.std() < noise.std() / 4  # Bilinear resizing alone divides it by 1.5.


@pytest.mark.parametrize(
    ("colour", "content"),
    [
        ("nv12_full", [[8, 250], [76, 76], [128, 128]]),
        ("nv21_full", [[8, 250], [76, 76], [128, 128]]),
        ("yuyv_full", [[[8, 128], [250, 128]], [[76, 128], [76, 128]]]),
    ],
)
def test_full_range_yuv_keeps_shadows_and_highlights(colour, content):
    actual = PIXEL_FORMATS[colour].to_bgr(np.array(content, np.uint8))
    assert actual[..., 1].tolist() == [[8, 250], [76, 76]]


@pytest.mark.parametrize(("colour", "chroma"), [("nv12_full", [85, 255]), ("nv21_full", [255, 85])])
def test_full_range_yuv_red_is_converted_to_red(colour, chroma):
    actual = PIXEL_FORMATS[colour].to_bgr(np.array([[76, 76], [76, 76], chroma], np.uint8))
    assert actual[0, 0].tolist() == pytest.approx([0, 0, 255], abs=1)
