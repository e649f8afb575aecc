"""Print the fraction of the area ahead that is road, for each frame of a source.

python road_ahead.py /dev/video0
"""

import sys

from edgeseg import Segmenter

with Segmenter() as segment:
    for result in segment.stream(sys.argv[1]):
        height, width = result.mask.shape
        ahead = result.mask_of("Road")[3 * height // 4 :, width // 3 : 2 * width // 3]
        print(f"{result.time:.2f} s: {ahead.mean():.0%} road, {result.dropped} frames dropped")
