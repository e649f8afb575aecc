"""Opening directories of images and masks."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from edgeseg import EdgesegError
from edgeseg.data.dataset import open_dataset
from edgeseg.data.labels import camvid
from edgeseg.data.labels.masks import IGNORE

MASK_VALUES = np.array([[0, 1, 2, 255]] * 3, np.uint8)


def write_sample(name="a", mask=MASK_VALUES, images="images", masks="masks"):
    for directory in (images, masks):
        Path(directory).mkdir(parents=True, exist_ok=True)
    PIL.Image.new("RGB", (4, 3)).save(f"{images}/{name}.JPG")
    image = PIL.Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask
    image.save(f"{masks}/{name}.png")


def load_first_label_row():
    return open_dataset(".").get_split("train")[0].load()[1][0].tolist()


def test_camvid_has_builtin_classes_and_void_label(shared_data):
    dataset = open_dataset(shared_data / "camvid")
    assert dataset.classes == camvid.CLASSES
    assert {name: len(split) for name, split in dataset.splits.items()} == {
        "train": 367,
        "val": 101,
    }
    assert dataset.get_split("val")[0].load()[1].min() == IGNORE


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_split_is_detected_in_both_directory_layouts(layout):
    for split in ("train", "val"):
        write_sample(
            split,
            MASK_VALUES,
            *(layout.format(kind=kind, split=split) for kind in ("images", "masks")),
        )
    assert [sample.image_path.stem for sample in open_dataset(".").get_split("val")] == ["val"]


def test_camvid_layout_with_other_file_names_is_not_camvid():
    write_sample("a", MASK_VALUES, "train", "trainannot")
    dataset = open_dataset(".")
    assert (len(dataset.classes), dataset.terms) == (3, "")


def test_validation_directory_without_masks_raises():
    write_sample("a", MASK_VALUES, "train/images", "train/masks")
    write_sample("b", MASK_VALUES, "valid/images", "valid/labels")
    with pytest.raises(EdgesegError, match="valid/images has no masks"):
        open_dataset(".")
    Path("valid/labels").rename("valid/masks")
    assert open_dataset(".").get_split("val")[0].image_path.stem == "b"


def test_last_frames_are_held_out_without_val_split():
    for number in range(1, 14):
        write_sample(f"frame{number}")
    Path("images/._frame1.JPG").write_bytes(b"macOS")
    assert [sample.image_path.stem for sample in open_dataset(".").get_split("val")] == [
        "frame12",
        "frame13",
    ]


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA", "I;16"])
def test_index_mask_gives_same_labels_in_every_image_mode(mode):
    image = PIL.Image.fromarray(MASK_VALUES).convert(mode)
    if mode == "P":
        image.putpalette(np.random.default_rng(0).integers(256, size=768, dtype=np.uint8).tobytes())
    write_sample(mask=image)
    assert load_first_label_row() == [0, 1, 2, IGNORE]


@pytest.mark.parametrize("mask", [np.uint8(255) * (MASK_VALUES > 1), MASK_VALUES > 1])
def test_binary_mask_gives_two_classes(mask):
    write_sample(mask=mask)
    assert load_first_label_row() == [0, 0, 1, 1]


def test_value_255_is_class_with_over_255_classes():
    Path("classes.txt").write_text("\n".join(map(str, range(300))))
    write_sample(mask=np.array([[0, 255, 299, 65535]] * 3, np.uint16))
    assert load_first_label_row() == [0, 255, 299, IGNORE]


def test_classes_file_accepts_bom_and_crlf():
    write_sample()
    Path("classes.txt").write_bytes("\ufefffloor\r\nwall \r\nétagère\r\n\r\n".encode())
    assert open_dataset(".").classes == ("floor", "wall", "étagère")


@pytest.mark.parametrize(
    ("corrupt_files", "expected_message"),
    [
        (lambda: Path("masks/a.png").rename("masks/b.png"), "has no mask"),
        (lambda: Path("masks/a.png").write_bytes(b"junk"), "cannot be read"),
        (lambda: Path("images/a.JPG").write_bytes(b"junk"), "cannot be decoded"),
        (lambda: Path("masks").rename("labels"), "not a dataset"),
        (lambda: write_sample(mask=MASK_VALUES * np.uint8(64)), "shades of grey"),
        (lambda: write_sample(mask=MASK_VALUES[:2]), "is 4x2, but its image is 4x3"),
        (
            lambda: write_sample(mask=np.dstack([MASK_VALUES, 0 * MASK_VALUES, MASK_VALUES])),
            "which colour",
        ),
        (lambda: PIL.Image.fromarray(MASK_VALUES).save("masks/a.png", "JPEG"), "is a JPEG"),
        (lambda: PIL.Image.fromarray(MASK_VALUES).save("images/a.png"), "share a name"),
        (lambda: Path("classes.txt").write_text("a\nb\n"), "holds the value 2"),
        (lambda: Path("classes.txt").write_text("a\n\nb\nc"), "Line 2"),
        (lambda: Path("classes.txt").write_text("a\nb\nc", "utf-16"), "not UTF-8"),
    ],
)
def test_invalid_mask_dataset_error_names_cause(corrupt_files, expected_message):
    write_sample()
    corrupt_files()
    with pytest.raises(EdgesegError, match=expected_message):
        load_first_label_row()
