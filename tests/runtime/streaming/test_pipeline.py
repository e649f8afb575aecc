"""`edgeseg run` on video files and images."""

import os
import shutil
import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest

from edgeseg import run, starter
from edgeseg.imaging.image_files import read_image, write_image
from edgeseg.imaging.overlay import draw_overlay
from edgeseg.model_file.onnx_file import find_default_model
from edgeseg.runtime.streaming.sources import open_source
from tests.support.videos import read_frame_images, write_video


@pytest.mark.slow
def test_run_reports_model_output_and_speed(cli, clip):
    Path("clip-overlay.mp4").write_bytes(b"earlier")
    lines = cli("run", clip, "--backend", "onnxruntime", "--frames", 2).out.splitlines()
    assert all(word in lines[0] for word in ("sasformer_b0", "onnxruntime", "int8+fp32"))
    assert lines[1] == "Wrote clip-overlay-2.mp4."
    assert "frames a second" in lines[2]
    assert all(stage in lines[3] for stage in ("decode", "network", "postprocess", "encode"))
    assert Path("clip-overlay.mp4").read_bytes() == b"earlier"


def list_mp4_boxes(path):
    """Return the types of the top-level boxes."""
    content, box_types = path.read_bytes(), []
    while content:
        box_size, box_type = struct.unpack_from(">I4s", content)
        content, box_types = content[box_size:], [*box_types, box_type]
    return box_types


@pytest.mark.slow
def test_overlay_video_is_browser_compatible_h264(segment, clip):
    run(segment, clip, "out.mp4")
    with av.open("out.mp4") as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt) == ("h264", "yuv420p")
    assert list_mp4_boxes(Path("out.mp4")) == [b"ftyp", b"free", b"mdat", b"moov"]  # no fragments
    for source, written in zip(read_frame_images(clip), read_frame_images("out.mp4"), strict=True):
        expected = segment(source).overlay(source, legend=True)
        assert np.abs(written.astype(int) - expected).mean() < 10


def test_video_encoder_preserves_colors():
    red = np.full((32, 32, 3), (20, 40, 220), np.uint8)
    np.testing.assert_allclose(
        read_frame_images(write_video(Path("red.mp4"), [red]))[0], red, atol=5
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_overlay_blends_rgb_colors_into_bgr(dtype):
    overlay = draw_overlay(
        np.zeros((1, 2, 3), np.uint8), np.array([[1, 0]], dtype), ((0, 0, 0), (200, 0, 8))
    )
    assert overlay.tolist() == [[[4, 0, 100], [0, 0, 0]]]


@pytest.mark.slow
def test_masks_are_lossless_and_sort_in_frame_order(cli_run, segment, clip):
    assert cli_run(clip, "--masks", "masks", "--json").json["frames"] == 12
    for path, image in zip(sorted(Path("masks").iterdir()), read_frame_images(clip), strict=True):
        mask = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
        np.testing.assert_array_equal(mask, segment(image).mask)
    assert not list(Path().glob("*.mp4"))


@pytest.mark.slow
def test_images_with_equal_stems_get_separate_masks(segment):
    for name in ("a.jpg", "a.png", "é b.PNG"):
        write_image(Path("in") / name, np.zeros((8, 8, 3), np.uint8))
    run(segment, "in", masks="masks")
    assert len(list(Path("masks").iterdir())) == 3
    assert run(segment, "in").output == Path("in-overlay")
    assert read_image(run(segment, "in/a.png").output).shape == (8, 8, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frames", "shape"),
    [
        ("pixel-motion-photo-2-hevc-tracks.mp4", 58, (1024, 768)),
        ("bear-vp9-odd-dimensions.webm", 30, (122, 162)),
        ("roadtrip-vp92-10bit.webm", 72, None),
        ("sample.avi", 96, None),
    ],
)
def test_real_videos_keep_frame_count_orientation_and_timestamps(
    segment, shared_data, name, frames, shape
):
    assert run(segment, shared_data / "videos" / name, "out.mp4").frames == frames
    input_frames, output_frames = (
        list(open_source(path)) for path in (shared_data / "videos" / name, "out.mp4")
    )
    assert output_frames[0].image.shape[:2] == (shape or input_frames[0].image.shape[:2])
    times = [float(frame.time - input_frames[0].time) for frame in input_frames]
    assert [float(frame.time) for frame in output_frames] == pytest.approx(times, abs=1e-3)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_and_mirror_tags_are_applied(clip, degrees, mirrored):
    with av.open(clip) as source, av.open("rotated.mp4", "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        stream.set_display_rotation(degrees, hflip=mirrored)
        for packet in source.demux():
            if packet.dts is not None:
                packet.stream = stream
                output.mux(packet)
    expected = np.rot90(read_frame_images(clip)[0], degrees // 90)
    np.testing.assert_array_equal(
        read_frame_images("rotated.mp4")[0], expected[:, :: -1 if mirrored else 1]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("gone.mp4", None, "does not exist"),
        ("empty.mp4", b"", "is empty"),
        ("junk.mp4", b"junk" * 999, "corrupt"),
        ("notes.txt", b"some notes\n" * 999, "no video"),
        ("junk.png", b"junk" * 999, "corrupt"),
    ],
)
def test_invalid_source_leaves_existing_output_unchanged(cli_run, name, content, cause):
    if content is not None:
        Path(name).write_bytes(content)
    Path("out.mp4").write_bytes(b"earlier")
    assert cause in cli_run(name, "-o", "out.mp4", "--overwrite").error
    assert Path("out.mp4").read_bytes() == b"earlier"


def write_with_b_frames(name, **options):
    """Write four seconds of moving noise with B-frames, as a camera's encoder would."""
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    with av.open(name, "w", options=options) as container:
        stream = container.add_stream("libx264", 10, {"x264-params": "b-adapt=0:keyint=8"})
        stream.width, stream.height = 64, 48
        for shift in range(40):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(noise, shift, 1))))
        container.mux(stream.encode())
    return Path(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in.avi", "in.ts", "in.mp4"])
def test_b_frames_keep_their_timestamps(segment, name):
    run(segment, write_with_b_frames(name), "out.mp4")
    assert [frame.time for frame in open_source("out.mp4")] == [
        Fraction(index, 10) for index in range(40)
    ]


@pytest.mark.slow
def test_lost_packet_is_reported_after_last_frame(cli_run):
    content = write_with_b_frames("in.ts").read_bytes()
    packets = [content[start : start + 188] for start in range(0, len(content), 188)]
    continuation_packets = [packet for packet in packets if packet[1:3] == b"\x01\x00"]
    packets.remove(continuation_packets[len(continuation_packets) // 2])
    Path("in.ts").write_bytes(b"".join(packets))
    assert "damaged packet" in cli_run("in.ts", "-o", "out.mp4").error
    assert len(read_frame_images("out.mp4")) == 40


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".h264"])
@pytest.mark.parametrize("fraction", [0.51, 0.9])
def test_truncated_video_yields_its_frames_and_raises(cli_run, suffix, fraction):
    path = write_with_b_frames(f"cut{suffix}", movflags="+faststart")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    error = cli_run(path, "-o", "out.mp4").error
    assert "cut short" in error
    assert f"holds {len(read_frame_images('out.mp4'))} frames" in error


@pytest.mark.slow
def test_output_never_overwrites_an_input(cli_run, clip, synthetic_dataset):
    shutil.copy(clip, "in.mp4")
    Path("link.mp4").symlink_to("in.mp4")
    for output in ("in.mp4", "./in.mp4", "link.mp4"):
        assert "would overwrite the input" in cli_run("in.mp4", "-o", output).error
    assert Path("in.mp4").read_bytes() == clip.read_bytes()
    images = synthetic_dataset / "images"
    assert "would overwrite" in cli_run(images / "00000.png", "-o", images / "00000.png").error
    assert (
        "overwrite a mask"
        in cli_run(images / "00000.png", "--masks", "m", "-o", "m/00000.png").error
    )
    for option in ("--masks", "-o"):
        assert "already holds images" in cli_run(images, option, images).error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("output", "cause"),
    [("out.gif", ".mp4"), ("out.png", "only one image"), ("file/out.mp4", "file")],
)
def test_unwritable_output_is_rejected(cli_run, clip, output, cause):
    Path("file").touch()
    assert cause in cli_run(clip, "-o", output).error


@pytest.mark.slow
def test_keyboard_interrupt_leaves_playable_video(segment, clip):
    def interrupt(task, frame_count, total):
        if frame_count == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(segment, clip, "out.mp4", progress=interrupt)
    assert len(read_frame_images("out.mp4")) == 5
    assert [path.name for path in Path().iterdir()] == ["out.mp4"]


@pytest.mark.slow
def test_show_without_display_raises(cli_run, clip, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)
    assert "needs a display" in cli_run(clip, "--show").error


def test_default_model_is_latest_export_or_starter():
    assert find_default_model() == starter.MODEL_FILE
    Path("exports").mkdir()
    for age, name in enumerate(("b", "a", "c")):
        Path(f"exports/{name}.onnx").touch()
        os.utime(f"exports/{name}.onnx", (0, 100 - age))
    assert find_default_model() == Path("exports/b.onnx")
