"""Measure the starter's mIoU on frames of unusual shapes, and on noisy 4K frames.

python -m benchmarks.inference.frame_geometry CAMVID
"""

import sys
from collections.abc import Callable, Iterable, Sequence

import cv2
import numpy as np

from edgeseg import Segmenter, Size
from edgeseg.data.dataset import open_dataset
from edgeseg.data.labels.masks import Labels
from edgeseg.evaluation.metrics import IouAccumulator
from edgeseg.imaging.preprocess import Image, Mask, get_size, preprocess_frame
from edgeseg.sampling import sample_evenly

FRAME_COUNT = 48
UHD = Size(3840, 2160)
NOISE_DEVIATIONS = (0, 5, 12)  # in 8-bit levels

Sample = tuple[Image, Labels]


def compute_miou(
    predict: Callable[[Image], Mask], samples: Iterable[Sample], classes: Sequence[str]
) -> float:
    accumulator = IouAccumulator(classes)
    for image, labels in samples:
        mask = cv2.resize(predict(image), get_size(labels), interpolation=cv2.INTER_NEAREST_EXACT)
        accumulator.update(np.asarray(mask, np.uint8), labels)
    return accumulator.compute_metrics().miou


def crop_samples(samples: Sequence[Sample], rows: slice, columns: slice) -> list[Sample]:
    return [(image[rows, columns], labels[rows, columns]) for image, labels in samples]


def join_samples(samples: Sequence[Sample], frame_count: int) -> list[Sample]:
    """Put `frame_count` frames from distant parts of the clip side by side."""
    step = len(samples) // frame_count
    groups = (samples[start::step] for start in range(step))
    return [
        (np.hstack([s[0] for s in group]), np.hstack([s[1] for s in group])) for group in groups
    ]


def compare_shapes(samples: Sequence[Sample], classes: Sequence[str]) -> None:
    full_slice = slice(None)
    shapes = {
        "4:1, three frames side by side": join_samples(samples, 3),
        "4:1, a strip of one frame": crop_samples(samples, slice(130, 250), full_slice),
        "2.4:1, a strip of one frame": crop_samples(samples, slice(90, 290), full_slice),
        "9:16, the sides of a frame": [
            *crop_samples(samples[::2], full_slice, slice(0, 202)),
            *crop_samples(samples[::2], full_slice, slice(-202, None)),
        ],
    }
    print("| Frames | Stretched | In windows |\n|---|---|---|")
    with Segmenter(windows=False) as stretching_segmenter, Segmenter() as default_segmenter:
        for name, frames in shapes.items():
            stretched_miou = compute_miou(
                lambda image: stretching_segmenter(image).mask, frames, classes
            )
            windowed_miou = compute_miou(
                lambda image: default_segmenter(image).mask, frames, classes
            )
            print(f"| {name} | {stretched_miou:.1f} | {windowed_miou:.1f} |", flush=True)


def compare_downscaling(samples: Sequence[Sample], classes: Sequence[str]) -> None:
    unit_noise = np.random.default_rng(0).standard_normal((*UHD[::-1], 3), np.float32)
    print("\n| Noise | Bilinear resize only | Averaged first |\n|---|---|---|")
    with Segmenter() as segment:
        size = segment.metadata.size
        for deviation in NOISE_DEVIATIONS:
            noise = np.rint(deviation * unit_noise).astype(np.int16)
            bilinear: list[Sample] = []
            averaged: list[Sample] = []
            for image, labels in samples:
                enlarged = cv2.resize(image, UHD, interpolation=cv2.INTER_CUBIC)
                frame = np.asarray(cv2.add(enlarged, noise, dtype=cv2.CV_8U), np.uint8)
                bilinear.append((np.asarray(cv2.resize(frame, size), np.uint8), labels))
                averaged.append((preprocess_frame(frame, size), labels))
            bilinear_miou, averaged_miou = (
                compute_miou(lambda image: segment(image).mask, frames, classes)
                for frames in (bilinear, averaged)
            )
            print(f"| {deviation} | {bilinear_miou:.1f} | {averaged_miou:.1f} |", flush=True)


def main(data: str) -> None:
    dataset = open_dataset(data)
    samples = [sample.load() for sample in sample_evenly(dataset.get_split("val"), FRAME_COUNT)]
    compare_shapes(samples, dataset.classes)
    compare_downscaling(samples, dataset.classes)


if __name__ == "__main__":
    main(*sys.argv[1:])
