"""Write a video of a drive down a synthetic street.

python synthetic_clip.py street.mp4 [--overwrite]
"""

import argparse
from fractions import Fraction
from pathlib import Path

from edgeseg import EdgesegError, Size
from edgeseg.data.synthetic.scene import generate_frames
from edgeseg.runtime.streaming.sinks.video import VideoWriter

FRAME_RATE = Fraction(25)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", type=Path)
parser.add_argument("--overwrite", action="store_true", help="replace an existing file")
arguments = parser.parse_args()

frames = generate_frames(seed=3, frame_count=100, size=Size(768, 512))
try:
    with VideoWriter(arguments.path, FRAME_RATE, overwrite=arguments.overwrite) as video:
        for index, frame in enumerate(frames):
            video.write(frame, index / FRAME_RATE)
except EdgesegError as error:
    parser.exit(1, f"Error: {error}\n")
