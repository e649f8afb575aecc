"""The INT8 part of the report of `edgeseg export`, as text and as JSON."""

from typing import Any

from edgeseg.cli.console import format_names
from edgeseg.export.int8 import Int8Report
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import (
    CLASS_DROP_MULTIPLIER,
    ESTIMATED_DROP_MULTIPLIER,
    AccuracyResult,
    serialize_stored,
)
from edgeseg.runtime.latency import format_latency_comparison

MAX_LISTED_LAYERS = 3


def serialize_report(report: Int8Report) -> dict[str, Any]:
    """Return `report` as the `int8` object of --json, with its accuracy at the top level."""
    report_fields = serialize_stored(report)
    config_fields = report_fields.pop("plan")
    if accuracy := report.plan.accuracy:
        report_fields |= config_fields["verdict"]
        report_fields |= {"drop": accuracy.drop, "class_drop": accuracy.class_drop}
    return report_fields | {
        "in_fp16": config_fields["in_fp16"],
        "sensitivities": config_fields["calibration"]["sensitivities"],
    }


def format_report(report: Int8Report, size: Size) -> list[str]:
    """Return `report` as lines of text. `size` is the input size of the exported model."""
    config = report.plan
    qat_note = ", which training used" if config.calibration.is_quantization_aware else ""
    lines = [
        f"Calibrated with {report.source}{qat_note}.",
        f"{report.share:.0f}% of the multiply-accumulates with weights are in INT8.",
    ]
    if config.fp16_layers:
        layer_names = format_names(config.fp16_layers, MAX_LISTED_LAYERS)
        lines.append(f"Kept {len(config.fp16_layers)} layers in FP16: {layer_names}")
    if report.before_qat:
        lines.append(f"Before --qat, the float model scored {report.before_qat:.2f}.")
    if config.accuracy:
        lines += _format_accuracy(report, config.accuracy)
    if estimate := report.synthetic_verdict:
        lines.append(
            f"On {estimate.image_count} synthetic scenes at {size}, the estimated loss is "
            f"{max(0, estimate.drop):.2f} of a budget of {report.max_drop:g}."
        )
    for backend, latency in report.latency_ms.items():
        lines.append(format_latency_comparison(backend, latency))
    return lines


def _format_accuracy(report: Int8Report, accuracy: AccuracyResult) -> list[str]:
    if accuracy.is_labelled:
        metric_name, drop_label = "mIoU", "Lost"
    else:
        metric_name = "Expected mIoU, without labels,"
        drop_label = f"With a safety factor of {ESTIMATED_DROP_MULTIPLIER:g}, it lost"
    if report.fp16:
        recorded_note, fp16_score = "", f" FP16 {report.fp16.miou:.2f} (on {report.fp16_ran_on}),"
    else:
        recorded_note = f", as recorded at {report.plan.input_size} (no images were given)"
        fp16_score = ""
    return [
        f"{metric_name} on {accuracy.image_count} held-out images{recorded_note}: "
        f"PyTorch {accuracy.float_miou:.2f},{fp16_score} INT8 {accuracy.miou:.2f}.",
        f"{drop_label} {max(0, accuracy.drop):.2f} of a budget of {report.max_drop:g}; the worst "
        f"class, {accuracy.worst_class}, lost {max(0, accuracy.class_drop):.2f} of "
        f"{CLASS_DROP_MULTIPLIER * report.max_drop:g}.",
    ]
