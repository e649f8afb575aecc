"""The `edgeseg bench` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress
from edgeseg.cli.options import make_option


def bench(
    model: options.ModelFile = None,
    backend: Annotated[
        str | None,
        make_option(f"The back end to time: {options.BACKEND_NAMES_HELP}.", "each usable one"),
    ] = None,
    frame: Annotated[str, Option(metavar="WxH", help="The frame size to time.")] = "1280x720",
    source: Annotated[
        str | None,
        make_option("Take the frames from this input, as for `edgeseg run`.", "a synthetic image"),
    ] = None,
    seconds: Annotated[float, Option(help="The measurement time for each back end.")] = 3,
    as_json: options.Json = False,
) -> None:
    """Measure a model's frame-to-mask speed on this machine."""
    from edgeseg.runtime.diagnostics import bench

    with show_progress() as progress:
        result = bench.bench(
            model, backend, frame=frame, source=source, seconds=seconds, progress=progress
        )
    lines = [f"{result.model.name}, on {result.frame} frames."]
    for name, timing in result.backends.items():
        memory = f"; peak memory {timing.peak_mb:.0f} MB" if timing.peak_mb else ""
        lines += [
            f"\n{name} ({timing.device}) in {timing.precision}: {timing.fps:.1f} frames a second; "
            f"first mask in {timing.start_seconds:.2f} s{memory}",
            f"  {'':12}{'p50 ms':>9}{'p99 ms':>9}",
            *(
                f"  {stage:12}{ms['p50']:9.2f}{ms['p99']:9.2f}"
                for stage, ms in timing.stage_ms.items()
            ),
        ]
    if result.unusable:
        lines += ["\nNot timed:", *(f"  {reason}" for reason in result.unusable.values())]
    print_report(asdict(result), lines, as_json)
