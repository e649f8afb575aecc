"""Verifying a back end against the probe: a generated image and PyTorch's output for it."""

import base64
import math
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgeseg.errors import EdgesegError
from edgeseg.imaging.preprocess import Image
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import Metadata, Probe
from edgeseg.parameters import format_parameter

InferenceFunction = Callable[[Sequence[Image]], NDArray[Any]]

PROBE_IMAGE_SIDE = 128
MAX_SAMPLE_COUNT = 8192
# The tolerance is a multiple of the exported graph's own rounding error, plus a base tolerance for
# a GPU's rounding. The base tolerance is a fraction of the logits' standard deviation between
# classes, or a fraction of a mask's pixels.
ROUNDING_ERROR_MULTIPLIER = 2.5
BASE_TOLERANCE = {"fp32": 0.02, "fp16": 0.1, "int8": 0.1}


class VerificationError(EdgesegError):
    """A back end's output for the probe does not match the model's."""


def resize_nearest(image: Image, size: Size) -> Image:
    """Resize by nearest neighbour in integer arithmetic, which is identical on every machine.

    Args:
        image: uint8 (height, width, 3).
        size: The size of the returned image.
    """
    rows = np.arange(size.height) * image.shape[0] // size.height
    columns = np.arange(size.width) * image.shape[1] // size.width
    return np.ascontiguousarray(image[rows][:, columns])


def make_probe(
    image: Image, expected: NDArray[Any], exported: NDArray[Any], precision: str
) -> Probe:
    """Return the probe that a model file stores.

    Args:
        image: uint8 BGR (height, width, 3), before `resize_nearest` scales it to the model's size.
        expected: PyTorch's output for the scaled image: float32 logits (classes, h, w) or a uint8
            mask (h, w).
        exported: The exported graph's output for it, of the same shape and dtype.
        precision: "fp32", "fp16" or "int8".
    """
    scale = 1 if expected.dtype == np.uint8 else expected.std(0).mean()
    expected_samples = _sample_output(expected)
    return {
        "image": base64.b64encode(cv2.imencode(".png", image)[1].tobytes()).decode(),
        "output": base64.b64encode(expected_samples.tobytes()).decode(),
        "tolerance": float(
            ROUNDING_ERROR_MULTIPLIER * _compute_error(exported, expected_samples)
            + BASE_TOLERANCE[precision] * scale
        ),
    }


def decode_probe_image(metadata: Metadata) -> Image:
    """Return the probe image in `metadata` at the model's size, as uint8 BGR (height, width, 3)."""
    content = np.frombuffer(base64.b64decode(metadata.get_probe()["image"]), np.uint8)
    return resize_nearest(
        np.asarray(cv2.imdecode(content, cv2.IMREAD_COLOR), np.uint8), metadata.size
    )


def verify_backend(infer: InferenceFunction, metadata: Metadata, description: str) -> None:
    """Raise VerificationError unless `infer` matches the probe at every index of a batch.

    Args:
        infer: Runs the network on a batch of uint8 BGR images at the model's size.
        metadata: The model file's metadata, which holds the probe.
        description: Names the back end and the model at the start of the error message.
    """
    expected_samples = np.frombuffer(base64.b64decode(metadata.get_probe()["output"]), "<f4")
    image, tolerance = decode_probe_image(metadata), metadata.get_probe()["tolerance"]
    for output in infer([image] * metadata.batch):
        if not np.isfinite(output).all():
            symptom = "it holds NaN or infinity, so an operation overflowed"
        elif not (error := _compute_error(output, expected_samples)) <= tolerance:
            metric = "pixel mismatch rate" if output.dtype == np.uint8 else "RMSE"
            symptom = f"{metric} {error:.3g} exceeds tolerance {tolerance:.3g}"
        else:
            continue
        raise VerificationError(
            f"{description} failed verification: its output for the model file's probe is wrong "
            f"({symptom}).",
            _suggest_fix(metadata),
        )


def format_fp16_parameter() -> str:
    """Return the export option that selects FP16, as the reader of a message would write it."""
    return format_parameter("precision", "fp16", flag="--fp16")


def _suggest_fix(metadata: Metadata) -> str:
    fix = {
        "int8": f"Export the model with {format_fp16_parameter()}",
        "fp16": f"Export the model as FP32, without {format_fp16_parameter()}",
    }.get(str(metadata.precision), "Update that library")
    if metadata.format_version == 1:  # The checksum of format 1 covers only the weights.
        fix = f"The file may be corrupt: copy it again. {fix} if it is intact"
    return f"{fix}, or choose another {format_parameter('backend')}."


def _sample_output(output: NDArray[Any]) -> NDArray[np.float32]:
    """Sample all classes and regions of `output`, with a step that is coprime to its size."""
    step = math.ceil(output.size / MAX_SAMPLE_COUNT)
    while math.gcd(step, output.size) > 1:
        step += 1
    return output.ravel()[::step].astype("<f4")


def _compute_error(output: NDArray[Any], expected_samples: NDArray[np.float32]) -> float:
    """Return the RMSE for logits, or the fraction of mismatched pixels for a mask."""
    actual = _sample_output(output)
    if output.dtype == np.uint8:
        return float(np.mean(actual != expected_samples))
    return float(np.sqrt(np.mean(np.square(actual - expected_samples, dtype=np.float64))))
