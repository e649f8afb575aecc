"""Bayer frames, the members of `Result`, and the example scripts."""

import runpy
import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest

from edgeseg import EdgesegError, Result, Size
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.imaging.pixel_formats import BGR, PIXEL_FORMATS
from edgeseg.model_file.metadata import generate_distinct_colors
from edgeseg.runtime.streaming.sources import open_source
from tests.support.paths import ROOT

EXAMPLES = ROOT / "examples"


pytestmark = pytest.mark.slow


def make_result(mask, segment, classes):
    colours = generate_distinct_colors(len(classes))
    return Result(mask, None, replace(segment.metadata, classes=classes, colours=colours), BGR)


@pytest.mark.parametrize("order", ["rggb", "grbg", "gbrg", "bggr"])
def test_bayer_format_name_gives_order_of_first_two_rows(segment, order):
    cell = np.array([{"b": 10, "g": 100, "r": 200}[letter] for letter in order], np.uint8)
    padded = np.tile(cell.reshape(2, 2), (20, 40))
    mosaic, colour = padded[:, :64], np.full((40, 64, 3), (10, 100, 200), np.uint8)
    np.testing.assert_array_equal(PIXEL_FORMATS[f"bayer_{order}"].to_bgr(mosaic), colour)
    result, expected = segment(mosaic, colour=f"bayer_{order}"), segment(colour)
    np.testing.assert_array_equal(result.overlay(mosaic), expected.overlay(colour))


def test_mask_of_and_shares_select_classes_by_name(segment):
    result = make_result(
        np.array([[0, 1, 1, 2]], np.uint8), segment, ("sky", "door", "door", "car")
    )
    assert result.shares == {"sky": 0.25, "door": 0.75, "car": 0}
    assert result.mask_of("door").tolist() == [[False, True, True, True]]
    assert result.mask_of("sky", "car").tolist() == [[True, False, False, False]]
    with pytest.raises(EdgesegError, match="Nearest: sky"):
        result.mask_of("Sky")
    with pytest.raises(EdgesegError, match="of a 4x1 frame, not a 2x2 one"):
        result.overlay(np.zeros((2, 2, 3), np.uint8))


def test_class_indices_above_255_keep_their_fraction_and_color(segment):
    result = make_result(np.array([[299, 43]], np.uint16), segment, tuple(map(str, range(300))))
    assert {name for name, fraction in result.shares.items() if fraction} == {"299", "43"}
    image = result.overlay(np.zeros((1, 2, 3), np.uint8))
    np.testing.assert_allclose(
        image[0, 0, ::-1], np.divide(generate_distinct_colors(300)[299], 2), atol=1
    )


def test_legend_shows_only_classes_in_the_mask(segment):
    mask, frame = np.zeros((360, 640), np.uint8), np.full((360, 640, 3), 90, np.uint8)
    mask[200:] = 2
    result = make_result(mask, segment, ("sky", "absent", "trottoir é"))
    image = result.overlay(frame, legend=True)
    rows, columns = np.nonzero((image != result.overlay(frame)).any(-1))
    assert rows.max() < 40 and columns.max() < 120
    legend_colors = {tuple(pixel) for pixel in image[:40, :120, ::-1].reshape(-1, 3).tolist()}
    assert [colour in legend_colors for colour in generate_distinct_colors(3)] == [
        True,
        False,
        True,
    ]
    assert (frame == 90).all()


def test_legend_shows_class_index_if_font_lacks_a_character(segment):
    mask, frame = np.zeros((360, 640), np.uint8), np.zeros((360, 640, 3), np.uint8)
    mask[200:] = 1

    def is_drawn_as_index(name):
        results = (make_result(mask, segment, ("sky", label)) for label in (name, "1"))
        return np.array_equal(*(result.overlay(frame, legend=True) for result in results))

    for name in ("ถนน", "road 🚗", "\x1b[0m", "caf\udce9", " "):
        assert is_drawn_as_index(name)
    assert not is_drawn_as_index("road?")
    assert is_drawn_as_index("trottoir é") == cv2.__version__.startswith("4.")


def test_stream_yields_every_video_frame_with_timestamp(segment, clip):
    for result, frame in zip(segment.stream(clip), open_source(clip), strict=True):
        assert (result.time, result.name, result.dropped) == (float(frame.time), frame.name, 0)
        np.testing.assert_array_equal(result.overlay(), segment(frame.image).overlay(frame.image))


@pytest.mark.parametrize(
    ("example", "expected"),
    [("segment_image", "Road"), ("road_ahead", "0.44 s"), ("camera_buffer", "confidence")],
)
def test_example_script_prints_expected_output(example, expected, clip, monkeypatch, capsys):
    cv2.imwrite("street.png", SyntheticScene(0, Size(320, 240)).load()[0])
    source = clip if example == "road_ahead" else "street.png"
    script = str(EXAMPLES / f"{example}.py")
    monkeypatch.setattr(sys, "argv", [script, str(source)])
    runpy.run_path(script, run_name="__main__")
    assert expected in capsys.readouterr().out
