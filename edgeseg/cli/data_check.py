"""The `edgeseg data check` command."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress
from edgeseg.cli.options import make_option

if TYPE_CHECKING:
    from edgeseg.data.checks.report import DataReport


def check(
    directory: Annotated[str, Argument(metavar="DIR", help="The labelled data set.")],
    sheet: Annotated[
        str | None,
        make_option(
            "The contact sheet to write: sample images with their labels.",
            "DIR-labels.jpg",
            metavar="FILE",
        ),
    ] = None,
    input_range: options.InputRange = None,
    overwrite: options.Overwrite = False,
    as_json: options.Json = False,
) -> None:
    """Check a labelled data set for errors.

    It reads every image and label, prints statistics for each class, and writes a contact sheet.
    The exit status is 1 if there is a problem.
    """
    from edgeseg.data.checks.report import check_data

    with show_progress() as progress:
        result = check_data(
            directory, sheet, progress, input_range=input_range, overwrite=overwrite
        )
    lines = [
        *(_format_class_table(result) if result.format else ()),
        *(f"Warning: {warning}" for warning in result.warnings),
        *(f"Problem: {problem}" for problem in result.problems),
        f"Contact sheet: {result.sheet}" if result.sheet else "",
        f"{len(result.problems):,} problem(s), {len(result.warnings)} warning(s).",
    ]
    print_report(asdict(result), lines, as_json)
    if result.problems:
        raise Exit(1)


def _format_class_table(result: "DataReport") -> list[str]:
    width = max(map(len, result.classes))
    counts = ", ".join(f"{count:,} {split}" for split, count in result.images.items())
    lines = [
        f"Format: {result.format}. Images: {counts}.",
        " " * width + "".join(f"{split + ' %':>10}{'images':>8}" for split in result.images),
    ]
    for name, statistics_by_split in result.classes.items():
        cells = (f"{cell.percent:10.2f}{cell.images:8}" for cell in statistics_by_split.values())
        lines.append(f"{name:<{width}}{''.join(cells)}")
    return lines
