"""V4L2 cameras, with a mock driver."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np
import pytest

from tests.support.cameras import make_serial_image
from tests.support.paths import ROOT
from tests.support.videos import read_frame_images


def run_with_v4l2_driver(*arguments, **environment):
    driver = Path("camera.so").absolute()
    source = ROOT / "tests/support/v4l2_camera.c"
    subprocess.run(["gcc", "-shared", "-fPIC", source, "-o", driver], check=True)
    environment = os.environ | {"LD_PRELOAD": str(driver)} | environment
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True
    )


READ_V4L2_FRAMES = """
import itertools, sys
from edgeseg.runtime.streaming.sources import SourceOptions, open_source
source = open_source("/dev/zero?size=192x96&format=" + sys.argv[1], SourceOptions(None, (0, 1020)))
for frame in itertools.islice(source, 6):
    print(int(frame.name) % 2, frame.image.shape, round(frame.image.mean()))
source.close()
"""


@pytest.mark.slow
def test_v4l2_camera_skips_truncated_mjpeg_frames():
    cv2.imwrite("frame.jpg", make_serial_image(0b111111))
    process = run_with_v4l2_driver("-c", READ_V4L2_FRAMES, "MJPG", CAMERA_FRAME="frame.jpg")
    assert process.stdout == "1 (96, 192, 3) 64\n" * 6, process.stderr
    assert "damaged frame" in process.stderr


@pytest.mark.slow
def test_v4l2_camera_scales_16_bit_frames_by_the_input_range():
    np.full((96, 192), 400, "<u2").tofile("frame.raw")
    process = run_with_v4l2_driver("-c", READ_V4L2_FRAMES, "Y16", CAMERA_FRAME="frame.raw")
    assert process.stdout.count("(96, 192, 3) 100\n") == 6, process.stderr


@pytest.mark.slow
def test_v4l2_camera_is_configured_read_and_reopened(tiny_model):
    options = ["--model", tiny_model, "--frames", "40", "--masks", "m", "--jsonl", "a.jsonl"]
    start_time, source = time.monotonic(), "/dev/zero?size=320x240&fps=60"
    stderr = run_with_v4l2_driver("-m", "edgeseg", "run", source, *options).stderr
    assert all(phrase in stderr for phrase in ("gives 320x240 at 50", "unplugged", "is back"))
    assert [mask.shape[:2] for mask in read_frame_images("m")] == [(240, 320)] * 40
    times = [json.loads(line)["time"] for line in Path("a.jsonl").read_text().splitlines()]
    assert times == sorted(times)
    assert start_time < times[0] < time.monotonic()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("/dev/null", "not a camera"),
        ("9999", "no camera at /dev/video9999"),
        ("/dev/video9999?size=big", "WIDTHxHEIGHT"),
        ("/dev/video9999?speed=1", "setting speed=1 is not valid"),
        ("ftp://127.0.0.1/a", "not one of"),
    ],
)
def test_invalid_camera_is_rejected(cli_run, source, cause):
    assert cause in cli_run(source).error
