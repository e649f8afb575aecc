"""V4L2 cameras as a source, read through OpenCV."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

import cv2
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.input_range import InputRange, convert_to_uint8
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.size import Size
from edgeseg.runtime.streaming.decoding.mjpeg import decode_mjpeg_frame
from edgeseg.runtime.streaming.frame import DEFAULT_FRAME_RATE, Frame
from edgeseg.runtime.streaming.sources import live
from edgeseg.runtime.streaming.sources.base import Source
from edgeseg.runtime.streaming.sources.live import Capture, Connection, LiveSource

Settings = dict[int, int]

JPEG_FOURCCS = (cv2.VideoWriter.fourcc(*"MJPG"), cv2.VideoWriter.fourcc(*"JPEG"))
GRAY16_FOURCC = cv2.VideoWriter.fourcc(*"Y16 ")

log = logging.getLogger(__name__)


def open_camera(text: str, input_range: InputRange | None) -> Source:
    """Open a V4L2 camera as a live source.

    Args:
        text: a device number or path, with optional settings such as
            ?size=1280x720&fps=30&format=MJPG.
        input_range: the values of 16-bit and float frames that become 0 and 255.
    """
    device, _, query = text.partition("?")
    path = Path(f"/dev/video{device}" if device.isdigit() else device)
    return LiveSource(
        partial(_connect_camera, path, _parse_settings(query), input_range), str(path), "camera"
    )


def _parse_settings(query: str) -> Settings:
    fields, settings = dict(parse_qsl(query, keep_blank_values=True)), Settings()
    # The order matters: the format limits the sizes, and the size limits the frame rates.
    if len(fields.get("format", "")) in (3, 4):
        fourcc = fields.pop("format").upper().ljust(4)
        settings[cv2.CAP_PROP_FOURCC] = cv2.VideoWriter.fourcc(*fourcc)
    if "size" in fields:
        size = Size.parse(fields.pop("size"))
        settings |= {cv2.CAP_PROP_FRAME_WIDTH: size.width, cv2.CAP_PROP_FRAME_HEIGHT: size.height}
    if fields.get("fps", "").isdecimal():
        settings[cv2.CAP_PROP_FPS] = int(fields.pop("fps"))
    if fields:
        raise EdgesegError(
            f"The camera setting {'='.join(fields.popitem())} is not valid.",
            "Write the settings like /dev/video0?size=1280x720&fps=30&format=MJPG.",
        )
    return settings


@contextmanager
def _connect_camera(
    path: Path, settings: Settings, input_range: InputRange | None
) -> Iterator[Connection]:
    if not path.exists():
        raise EdgesegError(
            f"There is no camera at {path}.", "`v4l2-ctl --list-devices` lists the cameras."
        )
    if not os.access(path, os.R_OK | os.W_OK):
        raise EdgesegError(
            f"You have no permission to open {path}.", "Join the group `video`, and log in again."
        )
    camera = cv2.VideoCapture(str(path), cv2.CAP_V4L2)
    try:
        for setting, value in settings.items():
            camera.set(setting, value)
        fourcc = round(camera.get(cv2.CAP_PROP_FOURCC))
        if fourcc in (*JPEG_FOURCCS, GRAY16_FOURCC):
            # OpenCV would conceal a JPEG's damage, and keep only the high byte of 16 bits.
            camera.set(cv2.CAP_PROP_CONVERT_RGB, 0)
        if not (camera.isOpened() and camera.grab()):
            raise EdgesegError(
                f"{path} gives no frames: it is in use, or is not a camera.",
                "A Jetson's CSI camera needs a GStreamer pipeline.",
            )
        frame_rate = Fraction(max(0, camera.get(cv2.CAP_PROP_FPS))).limit_denominator(1001)
        if any(round(camera.get(setting)) != value for setting, value in settings.items()):
            width, height = map(camera.get, (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT))
            log.warning(
                "%s does not support the requested mode, and gives %dx%d at %g fps.",
                path,
                width,
                height,
                frame_rate,
            )
        yield Connection(
            frame_rate or DEFAULT_FRAME_RATE, _read_captures(camera, path, fourcc, input_range)
        )
    finally:
        camera.release()


def _read_captures(
    camera: cv2.VideoCapture, path: Path, fourcc: int, input_range: InputRange | None
) -> Iterator[Capture | None]:
    def make_frame(pixels: NDArray[Any], seconds: Fraction, name: str) -> Frame:
        image = convert_to_uint8(pixels, input_range, f"A frame of {path}")
        return Frame(
            PIXEL_FORMATS["grey" if image.ndim == 2 else "bgr"].to_bgr(image), name, seconds
        )

    while camera.grab():
        now, timestamp = time.monotonic(), camera.get(cv2.CAP_PROP_POS_MSEC) / 1000
        # Most drivers timestamp a frame with the monotonic clock at capture.
        arrival_time = timestamp if 0 <= now - timestamp < live.READ_TIMEOUT_SECONDS else now
        if (pixels := _retrieve_pixels(camera, fourcc)) is not None:
            seconds = Fraction(round((timestamp or now) * 1e6), 10**6)
            yield Capture(arrival_time, partial(make_frame, pixels, seconds))
        else:
            yield None
    raise EdgesegError(f"Lost {path}: it stalled or was unplugged.")


def _retrieve_pixels(camera: cv2.VideoCapture, fourcc: int) -> NDArray[Any] | None:
    """Return the grabbed frame as BGR or grey, or None if it is damaged."""
    try:
        is_retrieved, pixels = camera.retrieve()
    except cv2.error:
        return None
    if not is_retrieved:
        return None
    if fourcc in JPEG_FOURCCS:
        return decode_mjpeg_frame(pixels.tobytes())
    return pixels
