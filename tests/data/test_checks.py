"""`edgeseg data check`, and the same check before training."""

import json
import logging
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from edgeseg import EdgesegError, check_data
from edgeseg.data.checks.duplicates import compute_thumbnail, find_near_duplicates
from edgeseg.data.dataset import FileSample, open_dataset
from edgeseg.distributed import DistributedContext
from edgeseg.progress import ignore_progress
from edgeseg.training.trainer import scan_training_data
from tests.support.label_exports import (
    COLORS,
    IGNORE_PYCOCOTOOLS_WARNING,
    build_frames,
    export_coco,
    export_index_masks,
    export_label_studio,
    export_labelme,
    generate_image,
    write_file,
)

pytestmark = IGNORE_PYCOCOTOOLS_WARNING


@pytest.fixture
def data_directory():
    export_index_masks("data", build_frames(count=10))
    return Path("data")


def save_with_orientation(path, pixels, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    PIL.Image.fromarray(pixels).save(path, exif=exif)


def test_valid_dataset_reports_class_frequencies_and_sheet(cli, data_directory):
    report = cli("data", "check", data_directory, "--json").json
    assert (report["problems"], report["warnings"]) == ([], [])
    assert report["images"] == {"train": 9, "val": 1}
    percent = 100 * np.mean([frame.mask == 1 for frame in build_frames(count=10)[:9]])
    assert report["classes"]["cone"]["train"] == {"percent": pytest.approx(percent), "images": 9}
    assert cv2.imread(report["sheet"]).shape[1] == 4 * 480
    assert f"{percent:.2f}" in cli("data", "check", data_directory).out


@pytest.mark.parametrize("has_class_names", [True, False])
def test_report_lists_every_error_with_its_file(cli, data_directory, has_class_names):
    images, masks = data_directory / "images/train", data_directory / "masks/train"
    valid_mask = build_frames()[0].mask
    if not has_class_names:
        (data_directory / "classes.txt").unlink()
    (masks / "frame8.png").unlink()
    write_file(masks / "frame9.png", valid_mask[:16])
    save_with_orientation(images / "frame10.jpg", generate_image(1), 6)
    write_file(masks / "frame11.png", valid_mask + 76 * np.eye(32, 48, dtype=np.uint8))
    write_file(masks / "frame12.png", COLORS[valid_mask])
    (masks / "frame13.png").unlink()
    write_file(masks / "frame13.jpg", valid_mask)
    (masks / "frame14.png").write_bytes((masks / "frame14.png").read_bytes()[:70])
    (images / "frame15.jpg").write_bytes((images / "frame15.jpg").read_bytes()[:-200])
    result = cli("data", "check", data_directory, "--json")
    expected_messages = [
        "no mask",
        "48x16",
        "EXIF",
        "value 76",
        "colours",
        "JPEG",
        "be read",
        "be decoded",
    ]
    problems = json.loads(result.out)["problems"]
    assert result.code == 1
    for number, (expected_message, problem) in enumerate(
        zip(expected_messages, problems, strict=True), 8
    ):
        assert expected_message in problem
        assert f"frame{number}." in problem


@pytest.mark.parametrize("orientation", range(2, 9))
@pytest.mark.parametrize("width", [32, 48])
def test_exif_orientation_requires_matching_mask_tag_or_size(data_directory, orientation, width):
    image = data_directory / "images/val/frame17.jpg"
    mask = data_directory / "masks/val/frame17.png"
    stored = np.kron(
        np.eye(2, 2, 1, np.uint8) + np.diag([0, 2]).astype(np.uint8),
        np.ones((16, width // 2), np.uint8),
    )
    save_with_orientation(image, np.dstack([100 * stored] * 3), orientation)
    (sample,) = open_dataset(data_directory).get_split("val")
    write_file(mask, stored)
    with pytest.raises(EdgesegError, match="EXIF rotation"):
        sample.load()
    save_with_orientation(mask, stored, orientation)
    upright, labels = sample.load()
    np.testing.assert_array_equal(np.rint(upright[..., 0] / 100), labels)
    if labels.shape != stored.shape:
        write_file(mask, labels.astype(np.uint8))
        np.testing.assert_array_equal(sample.load()[1], labels)


def test_exif_orientation_is_accepted_for_labelme_but_not_coco():
    for export, directory in ((export_labelme, "train"), (export_coco, "train2017")):
        export(export.__name__, build_frames())
        save_with_orientation(f"{export.__name__}/{directory}/frame8.jpg", generate_image(0), 3)
    assert check_data("export_labelme").problems == []
    assert "EXIF" in check_data("export_coco").problems[0]


def test_warnings_do_not_change_exit_status(cli, data_directory):
    write_file(data_directory / "classes.txt", "background\ncone\nfloor\nkerb\nghost")
    write_file(data_directory / "masks/train/frame9.png", np.eye(32, 48, dtype=np.uint8) * 3)
    write_file(data_directory / "masks/train/spare.png", build_frames()[0].mask)
    write_file(
        data_directory / "images/val/frame17.jpg",
        np.asarray(PIL.Image.open(data_directory / "images/train/frame8.jpg")),
    )
    warnings = cli("data", "check", data_directory, "--json").json["warnings"]
    unpaired, absent, rare, unscored, duplicates = warnings
    assert "spare.png" in unpaired
    assert absent.startswith("Absent from train") and "ghost" in absent
    assert rare.startswith("Rare") and unscored.startswith("Absent from val")
    assert "kerb" in rare and "kerb" in unscored
    assert "frame17.jpg of data/images/train/frame8.jpg" in duplicates


def test_missing_val_split_gives_warning():
    export_label_studio("data", build_frames())
    assert "no val split" in check_data("data").warnings[0]


def test_find_near_duplicates_matches_only_noisy_copies():
    rng = np.random.default_rng(0)
    references, unrelated = (
        [generate_image((kind, index)) for index in range(count)]
        for kind, count in enumerate((2000, 50))
    )
    copies = [
        np.clip(image + rng.normal(0, 8, image.shape), 0, 255).astype(np.uint8)
        for image in references[::40]
    ]
    matches = find_near_duplicates(
        list(map(compute_thumbnail, references)), list(map(compute_thumbnail, copies + unrelated))
    )
    assert matches == [(index, 40 * index) for index in range(50)]


def test_sheet_needs_overwrite_and_stays_outside_dataset(cli, data_directory, monkeypatch):
    write_file("data-labels.jpg", "existing content")
    assert check_data(data_directory).sheet == Path("data-labels-2.jpg")
    assert "--overwrite" in cli("data", "check", data_directory, "--sheet", "data-labels.jpg").error
    assert Path("data-labels.jpg").read_text() == "existing content"
    assert (
        cli("data", "check", data_directory, "--sheet", "data-labels.jpg", "--overwrite").code == 0
    )
    assert Path("data-labels.jpg").read_bytes() == Path("data-labels-2.jpg").read_bytes()
    result = cli(
        "data", "check", data_directory, "--sheet", data_directory / "a.png", "--overwrite"
    )
    assert "is inside the dataset" in result.error
    monkeypatch.chdir(data_directory / "images/train")
    before = sorted(Path("../..").rglob("*"))
    assert check_data("../..").sheet.is_file()
    assert sorted(Path("../..").rglob("*")) == before


def test_check_of_parent_directory_is_repeatable(data_directory):
    write_file("data.zip", "archive content")
    assert [check_data(".").problems for _ in range(2)] == [[], []]


def test_unknown_format_is_reported_as_problem(cli):
    Path("empty").mkdir()
    result = cli("data", "check", "empty", "--json")
    assert result.code == 1
    assert "not a dataset" in json.loads(result.out)["problems"][0]
    assert "does not exist" in cli("data", "check", "gone").error


def test_training_check_loads_each_sample_once(data_directory, monkeypatch, caplog):
    write_file(data_directory / "classes.txt", "background\ncone\nfloor\nghost")
    loaded, load = [], FileSample.load
    monkeypatch.setattr(FileSample, "load", lambda sample: loaded.append(sample) or load(sample))
    with caplog.at_level(logging.INFO, "edgeseg"):
        statistics = scan_training_data(
            open_dataset(data_directory), DistributedContext(), ignore_progress
        )
    assert len(loaded) == len(set(loaded)) == 10
    assert (
        statistics["train"][3].pixel_counts.tolist()
        == np.bincount(build_frames()[3].mask.ravel(), minlength=4).tolist()
    )
    assert "ghost" in caplog.text


def test_training_raises_sample_error_before_writing_output(cli, data_directory):
    for name in ("train/frame9", "val/frame17"):
        (data_directory / f"masks/{name}.png").unlink()
    error = cli("train", "--model", "sasformer_b0", "--data", data_directory, "--out", "run").error
    assert "frame9.jpg has no mask" in error and "lists 1 more" in error
    assert not Path("run").exists()
