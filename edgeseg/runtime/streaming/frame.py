"""The frame type that sources yield."""

from fractions import Fraction
from typing import NamedTuple

from edgeseg.imaging.preprocess import Image

DEFAULT_FRAME_RATE = Fraction(25)
SQUARE_PIXEL_ASPECT = Fraction(1)
NANOSECOND = Fraction(1, 10**9)


class Frame(NamedTuple):
    """A decoded frame and its metadata."""

    image: Image  # uint8 BGR, (height, width, 3), upright
    name: str  # unique within its source; the stem of its output files
    time: Fraction  # seconds, on the source's clock
    pixel_aspect: Fraction = SQUARE_PIXEL_ASPECT  # a pixel's width over its height
    # Set by a bag.
    frame_id: str = "camera"  # the coordinate frame in the message header
    recording_time: Fraction | None = None  # seconds; when the bag stored the message
    # Set by a live source.
    arrival_time: float | None = None  # seconds, from `time.monotonic`
    dropped_count: int = 0  # frames dropped since the source was opened


def format_frame_name(index: int) -> str:
    """Return `index` with leading zeros, so that names sort in frame order."""
    return f"{index:08}"
