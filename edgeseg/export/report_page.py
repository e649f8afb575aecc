"""The proof of an INT8 export, as one HTML page that needs nothing else."""

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import cv2
import jinja2
import numpy as np

from edgeseg.calibration.accuracy import AccuracyEvaluator, UnlabeledFrame
from edgeseg.export.int8 import Int8Report
from edgeseg.imaging.overlay import draw_overlay
from edgeseg.imaging.preprocess import Image, get_size
from edgeseg.model_file.metadata import CLASS_DROP_MULTIPLIER, ESTIMATED_DROP_MULTIPLIER
from edgeseg.models.network import Network
from edgeseg.models.predictor import Predictor
from edgeseg.runtime.result import MaskPredictor

TEMPLATE = Path(__file__).with_suffix(".html")
TITLE_PREFIX = b"<title>INT8 report: "
WORST_FRAMES = 4
PICTURE_WIDTH = 640
MARK = (255, 0, 255)


@dataclass(frozen=True)
class WorstFrame:
    name: str
    differing: float  # percent of pixels
    pictures: dict[str, str]  # base64 JPEG, by caption


def render_page(
    network: Network, proof: Int8Report, judge: AccuracyEvaluator | None, predictor: MaskPredictor
) -> str:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.from_string(TEMPLATE.read_text("utf-8")).render(
        metadata=network.metadata,
        proof=proof,
        verdict=proof.plan.accuracy,
        calibration=proof.plan.calibration,
        frames=list(_worst_frames(network, proof, judge, predictor)) if judge else [],
        class_allowance=CLASS_DROP_MULTIPLIER,
        margin=ESTIMATED_DROP_MULTIPLIER,
    )


def is_report_page(path: Path) -> bool:
    """Return whether the existing file `path` was written by `render_page`."""
    with path.open("rb") as file:
        template_head = TEMPLATE.read_bytes().partition(TITLE_PREFIX)[0] + TITLE_PREFIX
        return file.read(len(template_head)) == template_head


def _worst_frames(
    network: Network, proof: Int8Report, judge: AccuracyEvaluator, predictor: MaskPredictor
) -> Iterator[WorstFrame]:
    assert proof.plan.accuracy is not None
    reference, colours = Predictor(network, judge.windows), network.metadata.colours
    for index in np.argsort(proof.plan.accuracy.mismatch_fractions)[::-1][:WORST_FRAMES]:
        item = judge.held_out[index]
        name, image = (
            item if isinstance(item, UnlabeledFrame) else (item.image_path.name, item.read_image())
        )
        before, after = reference.predict_mask(image), predictor.predict_mask(image)
        marked = np.repeat(image.mean(2, keepdims=True) // 2, 3, 2).astype(np.uint8)
        # Thickened, or a line one pixel wide would not survive scaling.
        marked[cv2.dilate((before != after).astype(np.uint8), np.ones((2, 2), np.uint8)) > 0] = MARK
        pictures = {
            "PyTorch": draw_overlay(image, before, colours),
            "INT8": draw_overlay(image, after, colours),
            "Differences": marked,
        }
        encoded = {caption: _encode(picture) for caption, picture in pictures.items()}
        # A file's name may hold bytes that are not text.
        printable = name.encode(errors="replace").decode()
        yield WorstFrame(printable, 100 * float(np.mean(before != after)), encoded)


def _encode(image: Image) -> str:
    width, height = get_size(image)
    size = (PICTURE_WIDTH, max(1, min(4 * PICTURE_WIDTH, PICTURE_WIDTH * height // width)))
    small = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    return base64.b64encode(cv2.imencode(".jpg", small)[1].tobytes()).decode()
