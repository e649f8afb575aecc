"""The `edgeseg export` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress
from edgeseg.cli.options import make_option
from edgeseg.errors import EdgesegError


def export(
    model: Annotated[
        str, Option(help=f"The model to export: an architecture, {options.TRAINED_MODEL_HELP}.")
    ],
    weights: Annotated[
        str | None,
        make_option(
            "The weights to load if --model is an architecture: trained weights, or random for "
            "timing. Only random accepts --encoder and --set.",
            "the starter, for sasformer_b0",
        ),
    ] = None,
    encoder: options.Encoder = None,
    settings: options.ModelSettings = None,
    fp16: Annotated[bool, Option("--fp16", help="Export in FP16 instead of FP32.")] = False,
    int8: Annotated[
        bool, Option("--int8", help="Export in INT8, with the other layers in FP16.")
    ] = False,
    calib: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="A data set, image directory or video for calibration and verification; or an "
            "INT8 model file whose calibration is reused.",
        ),
    ] = None,
    max_drop: Annotated[
        float | None, make_option("The maximum loss of accuracy in INT8, in mIoU points.", "0.5")
    ] = None,
    observer: Annotated[
        str | None,
        make_option(
            "The method for INT8 activation ranges: minmax, percentile, entropy or mse; or auto "
            "for the best one for each tensor.",
            "auto",
        ),
    ] = None,
    report_path: Annotated[
        str | None,
        Option("--report", metavar="FILE", help="Write the INT8 report to this .html file."),
    ] = None,
    size: Annotated[
        str | None, make_option("The model's input size.", "the checkpoint's", metavar="WxH")
    ] = None,
    output: Annotated[
        str, Option(help="The graph's output: logits, or mask to include upsampling and argmax.")
    ] = "logits",
    batch: Annotated[
        int, Option(help="The number of frames in each inference, for several cameras.")
    ] = 1,
    path: Annotated[
        str | None,
        make_option(
            "The model file to write.", "exports/NAME-PRECISION.onnx", "-o", metavar="FILE"
        ),
    ] = None,
    input_range: options.InputRange = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Export a model to ONNX, and verify it against PyTorch."""
    if fp16 and int8:
        raise EdgesegError(
            "Give --fp16 or --int8, not both.", "--int8 already uses FP16 for the other layers."
        )
    from edgeseg.cli import int8_summary
    from edgeseg.export.exporter import export_model

    with show_progress() as progress:
        result = export_model(
            model,
            path,
            weights=weights,
            encoder=encoder,
            settings=options.parse_settings(settings),
            precision="int8" if int8 else "fp16" if fp16 else "fp32",
            calib=calib,
            max_drop=max_drop,
            observer=observer,
            report=report_path,
            size=size,
            output=output,
            batch=batch,
            input_range=input_range,
            overwrite=overwrite,
            progress=progress,
        )
    agreement = ", ".join(f"{percent:.2f}% on {name}" for name, percent in result.agreement.items())
    lines = [
        f"Wrote {result.path} ({result.precision}, {result.size}).",
        *(f"Wrote {other}." for other in (result.engine, result.page) if other),
        *(int8_summary.format_report(result.int8, result.size) if result.int8 else ()),
        f"Kept {result.kept_in_fp32} operations in FP32, where FP16 would overflow."
        if result.kept_in_fp32
        else "",
        f"Pixels that agree with PyTorch, over {result.checked_on}: {agreement}.",
        "To measure the INT8 accuracy loss on your own images, give --calib."
        if int8 and not calib
        else "",
        result.terms,
    ]
    int8_fields = int8_summary.serialize_report(result.int8) if result.int8 else None
    print_report(asdict(result) | {"int8": int8_fields}, lines, as_json)
