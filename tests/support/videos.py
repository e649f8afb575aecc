"""Writing and reading test videos."""

from fractions import Fraction

from edgeseg.runtime.streaming.sinks.video import VideoWriter
from edgeseg.runtime.streaming.sources import open_source


def write_video(path, images, frame_rate=Fraction(25)):
    """Encode uint8 BGR `images` as H.264 at `frame_rate`, and return `path`."""
    with VideoWriter(path, frame_rate, overwrite=True) as video:
        for index, image in enumerate(images):
            video.write(image, index / frame_rate)
    return path


def read_frame_images(source):
    """Return the uint8 BGR image of every frame of `source`."""
    return [frame.image for frame in open_source(source)]
