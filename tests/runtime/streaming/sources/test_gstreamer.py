"""GStreamer pipelines as sources."""

import os
import shutil
from contextlib import closing
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeseg import EdgesegError, run
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from tests.support.cameras import PASSWORD, Camera, make_serial_image, read_serial
from tests.support.videos import write_video

pytestmark = pytest.mark.usefixtures("shorten_read_timeout")
needs_gstreamer = pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="needs GStreamer")


@pytest.mark.slow
@needs_gstreamer
def test_appsink_pipeline_yields_frames_and_timestamps(segment):
    pipeline = (
        "videotestsrc is-live=true pattern=red num-buffers=12 ! "
        "video/x-raw, width=(int)161, height=(int)121, framerate=(fraction)40/1 ! appsink drop=1"
    )
    results = list(segment.stream(pipeline))
    assert len(results) + results[-1].dropped == 12
    for result in results:
        assert result.image.shape == (121, 161, 3)
        assert np.abs(result.image - np.array([0, 0, 255])).max() < 8
        assert (result.time - results[0].time) * 40 == pytest.approx(
            result.dropped - results[0].dropped + results.index(result), abs=0.01
        )


@pytest.mark.slow
@needs_gstreamer
def test_file_pipeline_drops_no_frames(segment):
    for serial in range(30):
        cv2.imwrite(f"a b{serial}.png", make_serial_image(serial))
    pipeline = 'multifilesrc location="a b%d.png" caps=image/png,framerate=25/1 ! pngdec'
    assert [read_serial(result.image) for result in segment.stream(pipeline)] == list(range(30))
    assert run(segment, pipeline, masks="masks", frames=2).frames == 2


@needs_gstreamer
@pytest.mark.parametrize(
    "pipeline",
    [
        'multifilesrc location="a b/%08d.png" caps=image/png,framerate=25/1 ! pngdec',
        "uridecodebin uri={directory_uri}/00000000.png ! queue",
    ],
)
def test_overwrite_keeps_input_files_of_pipeline(segment, pipeline):
    (directory := Path("a b").absolute()).mkdir()
    paths = [directory / f"{serial:08}.png" for serial in range(3)]
    for serial, path in enumerate(paths):
        cv2.imwrite(str(path), make_serial_image(serial))
    source = pipeline.format(directory_uri=directory.as_uri())
    with pytest.raises(EdgesegError, match="holds images that are inputs"):
        run(segment, source, masks=directory, overwrite=True)
    assert [read_serial(cv2.imread(str(path))) for path in paths] == [0, 1, 2]


@pytest.mark.slow
@needs_gstreamer
def test_stalled_pipeline_is_restarted(segment, caplog):
    with Camera("http", select_fault={20: "stall"}.get) as camera:
        pipeline = f"souphttpsrc location={camera.url} is-live=1 ! multipartdemux ! jpegdec"
        with closing(segment.stream(pipeline)) as results:
            assert any(read_serial(result.image) > 25 for result in results)
    assert "stalled" in caplog.text
    assert PASSWORD not in caplog.text


@pytest.mark.slow
@needs_gstreamer
@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [
        ("nvarguscamerasrc_typo ! nvvidconv", 'no element "nvarguscamerasrc_typo"'),
        (f"videotestsrc pattern=rtsp://me:{PASSWORD}@127.0.0.1/a ! queue", "could not set"),
        (f'videotestsrc pattern="rtsp://me:a {PASSWORD}@127.0.0.1" ! queue', "could not set"),
        (f"rtspsrc user-pw={PASSWORD}", "a ! between"),
        ("filesrc location=gone.mp4 ! decodebin", "not found"),
        ("videotestsrc name='a ! queue", "quotation"),
    ],
)
def test_invalid_pipeline_reports_gstreamer_error(cli_run, pipeline, cause):
    error = cli_run(pipeline).error
    assert cause in error
    assert PASSWORD not in error


def read_child_arguments():
    children = [path.read_text() for path in Path("/proc/self/task").glob("*/children")]
    return [Path(f"/proc/{pid}/cmdline").read_text() for pid in " ".join(children).split()]


@pytest.mark.slow
@needs_gstreamer
def test_pipeline_password_is_not_in_the_child_process_arguments():
    with Camera("http") as camera:
        location = f"http://{camera.address}/live user-id=admin user-pw={PASSWORD}"
        pipeline = f"souphttpsrc location={location} is-live=1 ! multipartdemux ! jpegdec"
        with closing(open_source(pipeline)) as source:
            assert read_serial(next(iter(source)).image) > 0
            arguments = "".join(read_child_arguments())
    assert "gstreamer_launcher" in arguments
    assert PASSWORD not in arguments
    assert "gstreamer_launcher" not in "".join(read_child_arguments())


@needs_gstreamer
@pytest.mark.parametrize(
    ("properties", "values", "expected"),
    [
        ("format=nv12 colorimetry=1:4:5:1", [135] * 64 + [74, 174] * 16, (40, 120, 200)),
        ("format=i420 colorimetry=1:4:5:1", [135] * 64 + [74] * 16 + [174] * 16, (40, 120, 200)),
        ("format=gray16-le ! video/x-raw,format=GRAY16_LE", [144, 1] * 64, 100),
        ("format=gray16-be ! video/x-raw,format=GRAY16_BE", [1, 144] * 64, 100),
        ("format=gray8 interlaced=true top-field-first=true", ([200] * 8 + [0] * 8) * 4, 200),
        ("format=gray8 interlaced=true top-field-first=false", ([200] * 8 + [0] * 8) * 4, 200),
    ],
)
def test_pipeline_caps_set_range_depth_and_interlacing(properties, values, expected):
    Path("in.raw").write_bytes(3 * bytes(values))
    pipeline = f"filesrc location=in.raw ! rawvideoparse width=8 height=8 {properties}"
    images = [frame.image for frame in open_source(pipeline, SourceOptions(input_range=(0, 1020)))]
    np.testing.assert_allclose(images, np.broadcast_to(expected, (3, 8, 8, 3)), atol=3)


def install_failing_launcher(monkeypatch, frame_count, message):
    """Mock gst-launch-1.0: send `frame_count` frames, print `message`, and exit with status 0."""
    Path("frames.mkv").touch()
    if frame_count:
        Path("frames.mkv").write_bytes(
            write_video(Path("a.mkv"), [make_serial_image(1)] * frame_count).read_bytes()
        )
    script = Path("gst-launch-1.0").absolute()
    script.write_text(
        f'#!/bin/bash\nlast="${{@: -1}}"\ncat frames.mkv >&"${{last#fd=}}"\necho "{message}" >&2\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)


def test_csi_camera_startup_error_is_raised(monkeypatch):
    install_failing_launcher(monkeypatch, 0, "Error generated. execute:1 No cameras available")
    with pytest.raises(EdgesegError, match="No cameras available"):
        open_source("nvarguscamerasrc ! nvvidconv")


@pytest.mark.parametrize(
    ("properties", "message", "expected"),
    [
        ("", "Error generated. capture failed", "capture failed. Reconnecting"),
        ("num-buffers=9", "Error generated. capture failed", "capture failed. Reconnecting"),
        ("num-buffers=-1", "", "closed the connection. Reconnecting"),
    ],
)
def test_csi_camera_is_reopened_after_end_of_stream(
    monkeypatch, caplog, properties, message, expected
):
    install_failing_launcher(monkeypatch, 3, message)
    with closing(open_source(f"nvarguscamerasrc {properties} ! nvvidconv")) as source:
        assert any(int(frame.name) >= 3 for frame in source)
    assert expected in caplog.text
