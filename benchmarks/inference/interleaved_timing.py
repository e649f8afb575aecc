"""Shared benchmark code: labelled frames, and interleaved timing of pipelines in one process."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg import Segmenter, Size, export_model
from edgeseg.data.dataset import Sample, open_dataset
from edgeseg.data.labels.masks import Labels
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import BackendUnavailableError
from edgeseg.evaluation.metrics import IouAccumulator
from edgeseg.imaging.preprocess import Image, preprocess_frame
from edgeseg.models.network import Network
from edgeseg.models.predictor import Predictor
from edgeseg.sampling import sample_evenly

FRAME_COUNT, FRAMES_PER_ROUND = 24, 4
MAX_DROP = 0.5

Pipeline = Callable[[Image], NDArray[Any]]


class Scene(NamedTuple):
    frame: Image
    labels: Labels


def parse_arguments(description: str | None, pass_count: int = 2) -> argparse.Namespace:
    """Parse the options that the pipeline benchmarks share. `pass_count` is a default."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model", default="sasformer_b0", help="an architecture name or a checkpoint"
    )
    parser.add_argument("--data", help="a dataset; the default is synthetic streets")
    parser.add_argument(
        "--passes", type=int, default=pass_count, help="the number of passes over the frames"
    )
    parser.add_argument("--skip", default="^$", help="a regex for the peers to skip")
    parser.add_argument("--keep", type=Path, help="a directory that caches this model's exports")
    return parser.parse_args()


def read_scenes(data: str | None, size: Size, split: str = "val") -> list[Scene]:
    """Return BGR frames and labels at `size`, from `split` of `data` or else synthetic."""
    samples: Sequence[Sample] = [SyntheticScene(seed, size) for seed in range(FRAME_COUNT)]
    if data:
        samples = sample_evenly(open_dataset(data).get_split(split), FRAME_COUNT)
    return [
        Scene(
            preprocess_frame(image, size),
            np.asarray(cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT), np.int16),
        )
        for image, labels in (sample.load() for sample in samples)
    ]


def create_edgeseg_pipelines(
    model: str, directory: Path, backends: Iterable[str], data: str | None
) -> dict[str, Pipeline]:
    """Return an FP16 and an INT8 pipeline for each usable back end, by display name.

    Args:
        model: An architecture name or a checkpoint.
        directory: The output directory for the exports. Earlier exports in it are reused.
        backends: The names of the back ends to try.
        data: The calibration dataset, or None for the checkpoint's INT8 configuration.
    """
    pipelines: dict[str, Pipeline] = {}
    for precision in ("fp16", "int8"):
        if not (path := directory / f"{precision}.onnx").exists():
            export_model(model, path, precision=precision, calib=data)
        for backend in backends:
            try:
                segmenter = Segmenter(path, backend)
            except BackendUnavailableError as error:
                print(f"Skipped for {precision}: {error}", file=sys.stderr)
                continue
            name = f"edgeseg {precision}, {backend} ({segmenter.precision})"
            pipelines[name] = lambda frame, segment=segmenter: segment(frame).mask  # type: ignore[misc]
    return pipelines


def compare_pipelines(
    pipelines: Mapping[str, Pipeline],
    peer_names: Sequence[str],
    network: Network,
    scenes: list[Scene],
    pass_count: int,
    pause_seconds: float = 0.25,
) -> None:
    """Time and score each pipeline, and print a Markdown table.

    Args:
        pipelines: The pipelines, by display name.
        peer_names: The pipelines that are not edgeseg's. Speed-ups are relative to the fastest of
            those that lose at most MAX_DROP points of mIoU.
        network: The float model, which gives the expected masks.
        scenes: The frames and their labels.
        pass_count: The number of passes over the frames.
        pause_seconds: The idle time before each pipeline's round.
    """
    classes, predict = network.metadata.classes, Predictor(network).predict_mask
    expected_masks, reference = [predict(scene.frame) for scene in scenes], IouAccumulator(classes)
    for mask, scene in zip(expected_masks, scenes, strict=True):
        reference.update(mask, scene.labels)
    times = {name: list[float]() for name in pipelines}
    agreements = {name: list[float]() for name in pipelines}
    accumulators = {name: IouAccumulator(classes) for name in pipelines}
    for first_index in [*range(0, len(scenes), FRAMES_PER_ROUND)] * pass_count:
        indices = range(first_index, min(first_index + FRAMES_PER_ROUND, len(scenes)))
        for name, segment in pipelines.items():
            time.sleep(pause_seconds)  # The previous pipeline's threads may still be spinning.
            segment(scenes[first_index].frame)
            masks = []
            for index in indices:
                start = time.perf_counter()
                masks.append(segment(scenes[index].frame))
                times[name].append(1000 * (time.perf_counter() - start))
            if len(agreements[name]) == len(scenes):
                continue  # Later passes only add timings.
            for index, mask in zip(indices, masks, strict=True):
                accumulators[name].update(mask, scenes[index].labels)
                agreements[name].append(float(np.mean(mask == expected_masks[index])))
    medians = {name: statistics.median(values) for name, values in times.items()}
    mious = {name: accumulators[name].compute_metrics().miou for name in pipelines}
    float_miou = reference.compute_metrics().miou
    fastest_peer_ms = min(
        medians[name] for name in peer_names if mious[name] >= float_miou - MAX_DROP
    )
    print(f"The float model scores {float_miou:.2f} mIoU on these {len(scenes)} frames.\n")
    print("| Pipeline | Median ms | Speed-up | mIoU | Agreement |\n|---|---|---|---|---|")
    for name, median in medians.items():
        quality = f"{mious[name]:.2f} | {statistics.mean(agreements[name]):.2%}"
        print(f"| {name} | {median:.2f} | {fastest_peer_ms / median:.2f} | {quality} |", flush=True)
