"""The `edgeseg run` command."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from edgeseg.cli import options
from edgeseg.cli.console import print_report, print_status, show_progress
from edgeseg.cli.options import make_option


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Exclude the objects that imports create from collection, to speed up start-up and exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run(
    source: Annotated[
        list[str],
        Argument(
            help="The input: a video, images, a directory, a glob pattern, a ROS bag, a camera "
            "such as /dev/video0, an rtsp:// or http:// URL, or a GStreamer pipeline."
        ),
    ],
    model: options.ModelFile = None,
    output: Annotated[
        str | None,
        make_option(
            "Write the overlay to this video, image or directory.",
            "an unused name in the current directory, if there is no other output",
            "-o",
            metavar="PATH",
        ),
    ] = None,
    masks: Annotated[
        str | None,
        Option(metavar="DIR", help="Write each frame's mask to this directory, as an index PNG."),
    ] = None,
    jsonl: Annotated[
        str | None,
        Option(metavar="FILE", help="Write each frame's time and class fractions as a JSON line."),
    ] = None,
    bag: Annotated[
        str | None,
        Option(
            metavar="PATH", help="Write the masks to a ROS 1 .bag file or a ROS 2 bag directory."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    show: Annotated[bool, Option("--show", help="Show the overlay in a window.")] = False,
    legend: Annotated[bool, Option(help="Draw a legend of the classes on the overlay.")] = True,
    side_by_side: Annotated[
        bool, Option("--side-by-side", help="Put the original frame beside the overlay.")
    ] = False,
    topic: options.Topic = None,
    frames: Annotated[int | None, make_option("Stop after this many frames.", "no limit")] = None,
    ca_file: Annotated[
        str | None,
        Option(metavar="FILE", help="Trust only these PEM certificates for https:// and rtsps://."),
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Do not verify the server's TLS certificate.")
    ] = False,
    input_range: options.InputRange = None,
    backend: options.BackendName = "auto",
    windows: options.UseWindows = None,
    stride: options.Stride = None,
    short_side: options.ShortSide = None,
    as_json: options.Json = False,
) -> None:
    """Segment a video, images, a ROS bag or a live camera."""
    window_setting = options.parse_windows(windows, stride, short_side)
    with _suspend_garbage_collection(), show_progress() as progress:
        from edgeseg.model_file.onnx_file import find_default_model
        from edgeseg.runtime.segmenter import Segmenter
        from edgeseg.runtime.streaming import pipeline

        segmenter = Segmenter(
            find_default_model() if model is None else model,
            backend,
            windows=window_setting,
            input_range=input_range,
            progress=progress,
        )
    with segmenter:
        print_status(f"Running {segmenter}.", as_json)
        with show_progress() as progress:
            result = pipeline.run(
                segmenter,
                source,
                output,
                masks,
                show,
                progress,
                jsonl=jsonl,
                bag=bag,
                topic=topic,
                frames=frames,
                legend=legend,
                side_by_side=side_by_side,
                ca_file=ca_file,
                insecure=insecure,
                overwrite=overwrite,
            )
    stages = ", ".join(f"{stage} {ms:.1f}" for stage, ms in result.stage_ms.items())
    paths = result.output, result.masks, result.jsonl, result.bag
    lines = [
        *(f"Wrote {path}." for path in paths if path),
        f"{result.frames} frames in {result.seconds:.1f} s: {result.fps:.1f} frames a second.",
        f"Dropped {result.dropped} frames. Mask latency: {age['p50']:.0f} ms at p50, "
        f"{age['p99']:.0f} ms at p99."
        if (age := result.age_ms)
        else "",
        f"Milliseconds per frame (the stages overlap): {stages}.",
    ]
    segmenter_fields = {
        "model": segmenter.path,
        "backend": segmenter.backend,
        "precision": segmenter.precision,
    }
    print_report(segmenter_fields | asdict(result), lines, as_json)
