"""The `edgeseg eval` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress


def evaluate(
    model: Annotated[
        str,
        Option(
            help="The model to evaluate: sasformer_b0 for the starter, a model file, an engine, "
            f"{options.TRAINED_MODEL_HELP}."
        ),
    ],
    data: options.Data,
    weights: options.Weights = None,
    split: Annotated[str, Option(help="The split to evaluate on: train, val or test.")] = "val",
    backend: options.BackendName = "auto",
    windows: options.UseWindows = None,
    stride: options.Stride = None,
    short_side: options.ShortSide = None,
    input_range: options.InputRange = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model's IoU on a labelled data set."""
    from edgeseg.evaluation import evaluator

    window_setting = options.parse_windows(windows, stride, short_side)
    with show_progress() as progress:
        result = evaluator.evaluate(
            model,
            data,
            split,
            backend,
            progress,
            weights=weights,
            windows=window_setting,
            input_range=input_range,
        )
    width = max(map(len, result.per_class))
    lines = [
        f"{name:<{width}}  {'absent' if iou is None else f'{iou:6.2f}'}"
        for name, iou in result.per_class.items()
    ]
    lines.append(
        f"mIoU {result.miou:.2f}, pixel accuracy {result.pixel_accuracy:.2f} "
        f"({result.images} {split} images{' in windows' if result.windows else ''}, "
        f"{result.backend}, {result.precision})"
    )
    print_report(asdict(result), [result.terms, *lines], as_json)
