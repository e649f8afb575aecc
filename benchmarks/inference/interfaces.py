"""Time the commands and Python calls that users make.

    python -m benchmarks.inference.interfaces VIDEO CAMVID [MODEL]

VIDEO is re-encoded at 1280x720. Each command runs in its own process, under GNU time.
"""

import itertools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from edgeseg import Segmenter, Size, Windows
from edgeseg.imaging.image_files import write_image
from edgeseg.imaging.preprocess import Image, preprocess_frame
from edgeseg.runtime.stopwatch import Stopwatch
from edgeseg.runtime.streaming.frame import DEFAULT_FRAME_RATE
from edgeseg.runtime.streaming.sinks.video import VideoWriter
from edgeseg.runtime.streaming.sources import open_source

FRAME_SIZE, FULL_HD, UHD = Size(1280, 720), Size(1920, 1080), Size(3840, 2160)
FRAME_COUNT = 200
CAMERA_PIPELINE = (
    "videotestsrc is-live=true pattern=ball ! video/x-raw,width=640,height=480,framerate=60/1"
)
CAMERA_INTERVAL_MS = 1000 / 60

Row = tuple[str, str]


def run_command(*arguments: object) -> tuple[Any, float, float]:
    """Run edgeseg with `arguments`. Return its JSON report if any, its seconds and its peak MB."""
    with tempfile.NamedTemporaryFile("r") as usage_file:
        start = time.perf_counter()
        command_line = [
            "time",
            "-f%M",
            "-o",
            usage_file.name,
            sys.executable,
            "-m",
            "edgeseg",
            *map(str, arguments),
        ]
        stdout = subprocess.run(command_line, capture_output=True, check=True).stdout
        seconds = time.perf_counter() - start
        return (
            "--json" in arguments and json.loads(stdout),
            seconds,
            int(usage_file.read()) * 1024 / 1e6,
        )


def measure_median_ms(function: Callable[[], object], round_count: int = 15) -> float:
    stopwatch = Stopwatch()
    for index in range(round_count + 1):
        with stopwatch(str(index)):
            function()
    return 1000 * statistics.median(list(stopwatch.seconds.values())[1:])


def write_clip(path: Path, video: str, frame_count: int) -> Path:
    frames = (frame for _ in itertools.count() for frame in open_source(video))
    with VideoWriter(path, DEFAULT_FRAME_RATE) as writer:
        for index, frame in enumerate(itertools.islice(frames, frame_count)):
            writer.write(preprocess_frame(frame.image, FRAME_SIZE), index / DEFAULT_FRAME_RATE)
    return path


def measure_stage_seconds(model: str, clip: Path) -> dict[str, float]:
    """Return the seconds per frame of each stage of a run, on one core with the others idle."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    stopwatch, frames = Stopwatch(), iter(open_source(clip))
    with (
        Segmenter(model) as segment,
        VideoWriter(clip.with_stem("alone"), DEFAULT_FRAME_RATE) as video,
    ):
        for _ in range(FRAME_COUNT):
            with stopwatch("decode"):
                frame = next(frames)
            with stopwatch("model"):
                result = segment(frame.image)
            with stopwatch("--masks"):
                write_image(clip.with_suffix(".png"), result.mask)
            with stopwatch("-o"):
                video.write(result.overlay(frame.image, legend=True), frame.time)
    return {stage: seconds / FRAME_COUNT for stage, seconds in stopwatch.seconds.items()}


def benchmark_run(model: str, video: str, directory: Path) -> Iterator[Row]:
    clip = write_clip(directory / "clip.mp4", video, FRAME_COUNT)
    run = partial(run_command, "run", "--json")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        stage_seconds = pool.submit(measure_stage_seconds, model, clip).result()
    for option, name in (("--masks", "masks"), ("-o", "out.mp4")):
        report, _, megabytes = run(clip, "--model", model, option, directory / name)
        max_fps = len(os.sched_getaffinity(0)) / (
            stage_seconds["decode"] + stage_seconds["model"] + stage_seconds[option]
        )
        utilization = f"{report['fps'] / max_fps:.0%} of the CPU limit of {max_fps:.1f}"
        yield (
            f"run {option}",
            f"{report['fps']:.1f} frames a second, {utilization}; {megabytes:.0f} MB",
        )
    long_clip = write_clip(directory / "longer.mp4", video, 10 * FRAME_COUNT)
    megabytes = run(long_clip, "--model", model, "-o", directory / "out.mp4", "--overwrite")[2]
    yield "the same, ten times as long", f"{megabytes:.0f} MB"

    report = run(
        CAMERA_PIPELINE, "--model", model, "--frames", 400, "--jsonl", directory / "live.jsonl"
    )[0]
    inference_ms = sum(report["stage_ms"].values()) - report["stage_ms"]["encode"]
    bound = f"two inferences and a frame are {2 * inference_ms + CAMERA_INTERVAL_MS:.0f} ms"
    yield "run on a 60 Hz camera", f"p99 age {report['age_ms']['p99']:.0f} ms; {bound}"
    run_one_frame = partial(
        run, clip, "--model", model, "--frames", 1, "--jsonl", directory / "1.jsonl", "--overwrite"
    )
    yield "run for one frame, start to exit", f"{measure_median_ms(run_one_frame, 5) / 1000:.2f} s"
    yield "--help", f"{measure_median_ms(partial(run_command, '--help')) / 1000:.2f} s"


def benchmark_segmenter(model: str, image: Image) -> Iterator[Row]:
    with Segmenter(model) as segment:
        for size in (FULL_HD, UHD):
            frame, stopwatch = preprocess_frame(image, size), Stopwatch()
            total_ms = measure_median_ms(partial(segment, frame, stopwatch), 40)
            overhead_fraction = 1 - stopwatch.seconds["network"] / sum(stopwatch.seconds.values())
            yield (
                f"a {size} frame",
                f"{total_ms:.1f} ms, {overhead_fraction:.0%} of it pre- and post-processing",
            )
        frame = preprocess_frame(image, FULL_HD)
        for name, compute in {
            "overlay": lambda result: result.overlay(frame, legend=True),
            "shares": lambda result: result.shares,
            "confidence": lambda result: result.confidence,
        }.items():
            results = [segment(frame) for _ in range(6)]
            median_ms = measure_median_ms(lambda: compute(results.pop()), 5)  # noqa: B023
            yield f"{name} at {FULL_HD}", f"{median_ms:.1f} ms"
    with Segmenter(model, windows=Windows()) as segment:
        yield (
            f"a {FULL_HD} frame in windows",
            f"{measure_median_ms(partial(segment, frame), 3):.0f} ms",
        )


def benchmark_datasets(model: str, data: Path, directory: Path) -> Iterator[Row]:
    report = run_command(
        "run", data / "val", "--model", model, "--masks", directory / "m", "--json"
    )[0]
    yield "run on a directory of 480x360 JPEGs", f"{report['fps']:.1f} images a second"
    model_path = Segmenter(model).path
    for name, arguments in {
        "eval of the model file": ("eval", "--model", model_path, "--data", data),
        "eval of the checkpoint": ("eval", "--model", model, "--data", data),
        "export --int8": ("export", "--model", model, "--int8", "-o", directory / "a.onnx"),
        "export --int8 --calib": (
            *("export", "--model", model, "--int8", "-o", directory / "a.onnx", "--calib", data),
        ),
    }.items():
        _, seconds, megabytes = run_command(*arguments)
        yield name, f"{seconds:.0f} s; {megabytes:.0f} MB"


def main(video: str, data: str, model: str = "sasformer_b0") -> None:
    with tempfile.TemporaryDirectory() as temporary:
        directory, image = Path(temporary), next(iter(open_source(video))).image
        rows = [benchmark_run(model, video, directory), benchmark_segmenter(model, image)]
        if not model.endswith(".onnx"):
            rows.append(benchmark_datasets(model, Path(data), directory))
        for row in itertools.chain(*rows):
            print("| {} | {} |".format(*row), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
