"""Write a dataset of synthetic streets in CVAT's "Segmentation mask" format.

python sample_export.py my-data
"""

import sys
from pathlib import Path

import numpy as np

from edgeseg import Size
from edgeseg.data.labels import camvid
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.imaging.image_files import write_image

IMAGE_COUNT, IMAGE_SIZE = 100, Size(384, 256)

output_directory = Path(sys.argv[1])
if output_directory.exists():
    sys.exit(f"{output_directory} already exists. Give a new output directory.")
palette = np.array(camvid.COLORS, np.uint8)[:, ::-1]
for index in range(IMAGE_COUNT):
    image, labels = SyntheticScene(100 + index, IMAGE_SIZE).load()
    write_image(output_directory / "JPEGImages" / f"frame_{index:06}.jpg", image)
    write_image(output_directory / "SegmentationClass" / f"frame_{index:06}.png", palette[labels])
classes = zip(camvid.CLASSES, camvid.COLORS, strict=True)
lines = [f"{name}:{red},{green},{blue}::\n" for name, (red, green, blue) in classes]
(output_directory / "labelmap.txt").write_text("# label:color_rgb:parts:actions\n" + "".join(lines))
