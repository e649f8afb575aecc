"""Live network cameras, served on loopback."""

import gc
import itertools
import json
import socket
import threading
import traceback
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import EdgesegError, run
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.redaction import redact_url
from tests.support.cameras import PASSWORD, Camera, read_serial, wait_until
from tests.support.soak import run_soak_test
from tests.support.videos import read_frame_images

pytestmark = pytest.mark.usefixtures("shorten_read_timeout")
parametrize_protocols = pytest.mark.parametrize("protocol", ["http", "rtsp"])


@pytest.mark.slow
@parametrize_protocols
def test_slow_consumer_gets_latest_frame_and_dropped_count(segment, protocol):
    with Camera(protocol) as camera, closing(segment.stream(camera.url)) as results:
        first = next(results)
        wait_until(lambda: camera.serial > read_serial(first.image) + 100)
        second = next(results)
        skipped_count = read_serial(second.image) - read_serial(first.image) - 1
        assert skipped_count > 50
        assert second.dropped - first.dropped == skipped_count
        assert second.time > first.time
        assert second.age > 0
        np.testing.assert_array_equal(second.mask, segment(second.image).mask)
    assert "edgeseg-camera" not in {thread.name for thread in threading.enumerate()}


@pytest.mark.slow
def test_rtsp_results_have_camera_timestamps(segment):
    with Camera("rtsp") as camera, closing(segment.stream(camera.url)) as results:
        offsets = [
            result.time - read_serial(result.image) / 100 for result in itertools.islice(results, 9)
        ]
    assert offsets[1:] == pytest.approx([offsets[-1]] * 8, abs=1e-4)


@pytest.mark.slow
@parametrize_protocols
@pytest.mark.parametrize("fault", ["stall", "disconnect", "garbage", "truncate"])
def test_stream_logs_fault_and_continues(protocol, fault, caplog):
    with (
        Camera(protocol, select_fault={80: fault}.get) as camera,
        closing(open_source(camera.url)) as source,
    ):
        serials = (read_serial(frame.image) for frame in source)
        received_serials = list(itertools.takewhile(lambda serial: serial < 100, serials))
    assert received_serials == sorted(set(received_serials))
    assert 80 not in received_serials
    assert camera.connection_count == (2 if fault in ("stall", "disconnect") else 1)
    expected = {"stall": "it stalled", "disconnect": "Lost"}.get(fault, "damaged frame")
    assert expected in caplog.text
    assert ("is back" in caplog.text) == (camera.connection_count == 2)
    assert PASSWORD not in caplog.text


@pytest.mark.slow
@parametrize_protocols
def test_live_run_reports_drops_and_age_without_password(cli_run, protocol):
    with Camera(protocol) as camera:
        cli_result = cli_run(
            camera.url, "--frames", 5, "--json", "--jsonl", "a.jsonl", "-o", "a.mp4"
        )
        assert cli_run(camera.url, "--frames", 1).code == 0
    report, lines = cli_result.json, list(map(json.loads, Path("a.jsonl").read_text().splitlines()))
    assert report["frames"] == len(read_frame_images("a.mp4")) == 5
    ages_ms = [line["age_ms"] for line in lines]  # rounded to 0.1 ms
    assert min(ages_ms) > 0
    expected_ages_ms = {
        f"p{rank}": np.percentile(ages_ms, rank, method="lower") for rank in (50, 99)
    }
    assert report["age_ms"] == pytest.approx(expected_ages_ms, abs=0.051)
    assert lines[-1]["dropped"] == report["dropped"]
    assert sorted(path.name for path in Path().glob("*.mp4")) == ["a.mp4", "stream-overlay.mp4"]
    assert PASSWORD not in cli_result.out + cli_result.err
    assert not any(PASSWORD.encode() in path.read_bytes() for path in Path().glob("*.*4"))


@pytest.mark.slow
def test_keyboard_interrupt_ends_live_run_normally(segment):
    def interrupt(task, frame_count, total):
        if frame_count == 3:
            raise KeyboardInterrupt

    with Camera("http") as camera:
        assert run(segment, camera.url, "out.mp4", progress=interrupt).frames == 3
    assert len(read_frame_images("out.mp4")) == 3


@parametrize_protocols
def test_connection_errors_omit_password(protocol):
    with socket.socket() as unused_socket, Camera(protocol) as camera:
        unused_socket.bind(("127.0.0.1", 0))
        closed_port_url = (
            f"{protocol}://127.0.0.1:{unused_socket.getsockname()[1]}/?password={PASSWORD}"
        )
        wrong_user_url, mistyped_url = (
            camera.url.replace("admin", "guest"),
            camera.url.replace("//", "/"),
        )
        for url, cause in {
            wrong_user_url: "401",
            closed_port_url: "refused",
            mistyped_url: "starts with",
        }.items():
            with pytest.raises(EdgesegError, match=cause) as error:
                open_source(url)
            assert PASSWORD not in "".join(traceback.format_exception(error.value))


@given(
    password=st.text("Z@:/?#&=", min_size=1, max_size=8),
    template=st.sampled_from(
        ["me:{}@cam:554/a", "cam/a?pwd={}&b=1", "cam/user=me_password={}_b=1"]
    ),
)
def test_redact_url_removes_entire_password(password, template):
    assert "Z" not in redact_url("rtsp://" + template.format(password))


@pytest.mark.slow
def test_short_soak_has_no_lost_frames_or_leaks(tiny_model):
    gc.freeze()  # Each memory sample collects garbage, which is slow with PyTorch loaded.
    try:
        report = run_soak_test(tiny_model, frame_count=600)
    finally:
        gc.unfreeze()
    assert report["errors"] == []
    assert report["reconnections"] > 0
