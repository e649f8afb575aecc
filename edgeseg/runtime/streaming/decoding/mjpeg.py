"""Detecting damage in Motion JPEG frames, which FFmpeg and OpenCV conceal without an error."""

import re

import simplejpeg

from edgeseg.errors import EdgesegError
from edgeseg.imaging.decoding import (
    END_OF_IMAGE,
    JPEG_CORRUPTION_PATTERN,
    ZEROED_BLOCK,
    Pixels,
    decode_image,
)

# libjpeg reports only its first warning, so these two about the header may hide damage.
SUSPECT_WARNING_PATTERN = f"{JPEG_CORRUPTION_PATTERN}|invalid sos|unknown jfif"


def decode_mjpeg_frame(content: bytes) -> Pixels | None:
    """Decode the JPEG `content` as `decode_image` does. Return None if it is damaged."""
    try:  # Some cameras omit END_OF_IMAGE. A truncated scan is detected regardless.
        return decode_image(content + END_OF_IMAGE, "The frame", apply_orientation=False)
    except EdgesegError:
        return None


def is_mjpeg_frame_damaged(content: bytes) -> bool:
    """Return whether the JPEG `content` is damaged. Only a suspect one is fully decoded."""
    try:
        # The smallest output, 1/8 of each side, skips nearly all but the entropy decoding.
        simplejpeg.decode_jpeg(content + END_OF_IMAGE, "GRAY", min_height=1, min_width=1)
        is_suspect = ZEROED_BLOCK in content.rstrip(b"\0")
    except ValueError as error:  # FFmpeg also reads variants that libjpeg does not.
        is_suspect = re.search(SUSPECT_WARNING_PATTERN, str(error)) is not None
    return is_suspect and decode_mjpeg_frame(content) is None
