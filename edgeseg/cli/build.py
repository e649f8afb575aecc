"""The `edgeseg build` command."""

from typing import Annotated

from typer import Argument

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress
from edgeseg.cli.options import make_option


def build(
    file: Annotated[str, Argument(help="The .onnx model file.")],
    output: Annotated[
        str | None,
        make_option(
            "The engine file to write.",
            "the model file's path with the suffix .engine; in ./exports for the starter",
            "-o",
            metavar="FILE",
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Build a TensorRT engine for this machine's GPU.

    For an INT8 model, it also compares the engine's latency with that of FP16.
    """
    from edgeseg.runtime.engine import build_engine, measure_engine_latencies
    from edgeseg.runtime.latency import format_latency_comparison

    with show_progress() as progress:
        engine = build_engine(file, output, progress, overwrite=overwrite)
        latency = measure_engine_latencies(file, progress)
    lines = [f"Wrote {engine}.", format_latency_comparison("tensorrt", latency) if latency else ""]
    print_report({"engine": engine, "latency_ms": latency}, lines, as_json)
