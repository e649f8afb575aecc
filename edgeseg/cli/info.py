"""The `edgeseg info` command."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from edgeseg.cli import options
from edgeseg.cli.console import format_names, print_report
from edgeseg.cli.options import make_option
from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size

if TYPE_CHECKING:
    from edgeseg.model_file.metadata import Costs, Metadata

MAX_LISTED_CLASSES = 20


def info(
    model: Annotated[
        str | None, Argument(help=f"An architecture, a model file, {options.TRAINED_MODEL_HELP}.")
    ] = None,
    classes: Annotated[
        int | None, make_option("The number of classes for an architecture.", "150")
    ] = None,
    size: Annotated[
        str | None,
        make_option("The input size for counting operations.", "the model's", metavar="WxH"),
    ] = None,
    encoder: options.Encoder = None,
    settings: options.ModelSettings = None,
    as_json: options.Json = False,
) -> None:
    """Show a model's size, classes and scores.

    Without a model, it lists the parameters and operations of every architecture.
    """
    from edgeseg.model_file.onnx_file import ModelFile, is_model_file

    is_exported = model is not None and is_model_file(model)
    if (model is None or is_exported) and (classes or size or encoder or settings):
        raise EdgesegError(
            "--classes, --size, --encoder and --set need an architecture.",
            "Give one, such as sasformer_b0, or omit them.",
        )
    if model is None:
        from edgeseg.export.model_info import compute_preset_complexities

        table = compute_preset_complexities()
        lines = [f"{name:<13} {_format_costs(costs)}" for name, costs in table.items()]
        print_report(table, ["For 150 classes at 512x512:", *lines], as_json)
        return
    if is_exported:
        metadata = ModelFile.open(model).metadata
    else:
        from edgeseg.export.model_info import get_model_info

        input_size = Size.parse(size) if size else None
        metadata = get_model_info(
            model, classes, input_size, encoder, options.parse_settings(settings)
        )
    report_fields = metadata.serialize()
    del report_fields["int8"], report_fields["probe"]
    lines = _format_metadata(metadata, is_exported)
    print_report(report_fields.pop("costs") | report_fields, lines, as_json)


def _format_metadata(metadata: "Metadata", is_exported: bool) -> list[str]:
    from edgeseg.imaging.input_range import format_input_range

    costs = f": {_format_costs(metadata.costs)}" if metadata.costs else ""
    class_names = format_names(metadata.classes, MAX_LISTED_CLASSES)
    lines = [
        f"{metadata.architecture} at {metadata.size}{costs}",
        f"{len(metadata.classes)} classes: {class_names}",
    ]
    if metadata.input_range:
        input_range = format_input_range(metadata.input_range)
        lines.append(f"Input range of 16-bit and float images: {input_range}")
    for split, scores in metadata.scores.items():
        conditions = f"at {scores['size']} in {scores['precision']}"
        lines.append(f"PyTorch {split} mIoU {conditions}: {scores['miou']:.2f}")
    if is_exported:
        lines.append(f"Exported as {metadata.precision}, giving {metadata.output}")
    for backend, percent in metadata.check.get("agreement", {}).items():
        frames = metadata.check["frames"]
        lines.append(f"Agrees with PyTorch on {percent:.2f}% of pixels on {backend} ({frames})")
    return [*lines, metadata.terms]


def _format_costs(costs: "Costs") -> str:
    return (
        f"{costs['params'] / 1e6:.2f} M parameters, {costs['gmacs']:.2f} GMACs "
        f"({costs['gmacs_exported']:.2f} as exported)"
    )
