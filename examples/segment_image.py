"""Print the fraction of an image that each class covers, and save an overlay.

python segment_image.py street.jpg
"""

import sys

import cv2

from edgeseg import Segmenter

with Segmenter() as segment:
    (result,) = segment.stream(sys.argv[1])

for name, fraction in result.shares.items():
    print(f"{name:12} {fraction:6.1%}")
cv2.imwrite("overlay.jpg", result.overlay(legend=True))
