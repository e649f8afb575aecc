"""Segment an NV12 buffer with padded rows, as a camera driver provides it.

python camera_buffer.py street.jpg
"""

import sys

import cv2
import numpy as np

from edgeseg import Segmenter

WIDTH, HEIGHT, PITCH = 640, 480, 768

# This simulates a driver: the Y plane is a photo, and the UV plane below it is neutral gray.
buffer = np.full(HEIGHT * 3 // 2 * PITCH, 128, np.uint8)
frame = buffer.reshape(-1, PITCH)[:, :WIDTH]
photo = np.asarray(cv2.imread(sys.argv[1], cv2.IMREAD_GRAYSCALE))
frame[:HEIGHT] = cv2.resize(photo, (WIDTH, HEIGHT))

with Segmenter(colour="nv12") as segment:
    result = segment(frame)
    print(
        f"A mask of {result.mask.shape}, with a mean confidence of {result.confidence.mean():.2f}"
    )
