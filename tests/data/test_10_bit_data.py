"""Training, scoring and calibrating on 10-bit images in 16-bit PNG files."""

import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from edgeseg import EdgesegError, evaluate, train
from edgeseg.calibration.frames import select_frames
from edgeseg.data.dataset import open_dataset
from edgeseg.data.unlabelled.recordings import find_recordings
from edgeseg.imaging.image_files import read_image
from edgeseg.models.checkpoint import load_checkpoint, read_metadata
from edgeseg.progress import ignore_progress
from tests.support.networks import make_quick_recipe
from tests.support.paths import RELEASED

WITHOUT_RANGE = RELEASED / "1" / "sasformer.safetensors"
WITH_RANGE = RELEASED / "2" / "sasformer.safetensors"  # the same weights, with 0:1023


@pytest.fixture(scope="module")
def dataset_10_bit(synthetic_dataset, tmp_path_factory):
    root = shutil.copytree(synthetic_dataset, tmp_path_factory.mktemp("10-bit") / "data")
    for path in list((root / "images").iterdir()):
        pixels = np.rint(read_image(path) * (1023 / 255)).astype(np.uint16)
        path.unlink()
        cv2.imwrite(str(path.with_suffix(".png")), pixels)
    return root


@pytest.mark.parametrize(
    "options", ["train --out run --data", "eval --data", "export --int8 --calib"]
)
def test_missing_range_gives_one_error(cli, dataset_10_bit, options):
    result = cli(*options.split(), dataset_10_bit, "--model", WITHOUT_RANGE)
    assert result.error.endswith("or use --input-range auto.")
    assert result.err.count("uint16") == 1
    assert list(Path().iterdir()) == []


@pytest.mark.slow
def test_eval_uses_given_or_stored_range(cli, synthetic_dataset, dataset_10_bit):
    expected = evaluate(WITHOUT_RANGE, synthetic_dataset).per_class
    options = ["--data", dataset_10_bit, "--input-range", "0:1023", "--json"]
    assert cli("eval", "--model", WITHOUT_RANGE, *options).json["per_class"] == expected
    assert evaluate(WITH_RANGE, dataset_10_bit).per_class == expected
    assert evaluate(WITH_RANGE, dataset_10_bit, input_range=(0, 4095)).per_class != expected


@pytest.mark.parametrize("subdirectory", ["", "images"])
def test_calibration_uses_stored_range(synthetic_dataset, dataset_10_bit, subdirectory):
    metadata = read_metadata(WITH_RANGE)
    actual, expected = (
        select_frames(root / subdirectory, metadata, ignore_progress)
        for root in (dataset_10_bit, synthetic_dataset)
    )
    np.testing.assert_array_equal(actual.calibration, expected.calibration)
    np.testing.assert_array_equal(
        actual.get_check_frames(metadata), expected.get_check_frames(metadata)
    )


@pytest.mark.slow
def test_fine_tuning_inherits_range_and_resume_requires_it(dataset_10_bit):
    recipe = make_quick_recipe(steps=1, model={})
    report = train(WITH_RANGE, dataset_10_bit, "run", recipe)
    assert load_checkpoint(report.checkpoint).metadata.input_range == (0, 1023)
    with pytest.raises(EdgesegError, match=r"input_range is 'auto', but .* '0:1023'"):
        train(WITH_RANGE, dataset_10_bit, "run", recipe, input_range="auto", resume=True)


def test_unlabelled_recordings_use_dataset_range(synthetic_dataset, dataset_10_bit):
    dataset = open_dataset(synthetic_dataset).with_input_range((0, 1023))
    (recording,) = find_recordings(dataset_10_bit / "images", dataset)
    _, frame = next(recording.read_frames(None))
    np.testing.assert_array_equal(frame.image, dataset.get_split("train")[0].read_image())
    (recording,) = find_recordings(dataset_10_bit / "images", replace(dataset, input_range=None))
    with pytest.raises(EdgesegError, match="input_range="):
        next(recording.read_frames(None))


def test_data_check_takes_range(cli, dataset_10_bit):
    assert "--input-range" in cli("data", "check", dataset_10_bit).error
    report = cli("data", "check", dataset_10_bit, "--input-range", "0:1023", "--json").json
    assert (report["problems"], sum(report["images"].values())) == ([], 14)
