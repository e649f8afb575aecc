"""ADE20K and Cityscapes, in their own layouts."""

from pathlib import Path

import numpy as np
import pytest

from edgeseg import EdgesegError
from edgeseg.data.class_matching import require_same_classes
from edgeseg.data.dataset import open_dataset
from edgeseg.data.labels import ade20k
from edgeseg.data.labels.masks import IGNORE
from edgeseg.imaging.image_files import write_image


def write_sample(image, mask, values):
    write_image(Path(image), np.zeros((1, len(values), 3), np.uint8))
    write_image(Path(mask), np.array([values], np.uint8))


def load_first_label_row(dataset, split="val"):
    return dataset.get_split(split)[0].load()[1][0].tolist()


def write_ade20k(root, prefix="ADE_", values=(0, 1, 150)):
    for split, split_prefix in (("training", "train"), ("validation", "val")):
        name = f"{split}/{prefix}{split_prefix}_00000001"
        write_sample(f"{root}/images/{name}.jpg", f"{root}/annotations/{name}.png", values)


@pytest.mark.parametrize(
    ("root", "data_directory"), [("ade", "ade"), ("ADEChallengeData2016", ".")]
)
def test_ade20k_ignores_zero_and_decrements_other_values(root, data_directory):
    write_ade20k(root)
    dataset = open_dataset(data_directory)
    assert load_first_label_row(dataset) == [IGNORE, 0, 149]
    assert (len(set(dataset.classes)), dataset.classes[2], dataset.classes[-1]) == (
        150,
        "sky",
        "flag",
    )


def test_other_dataset_in_ade20k_layout_keeps_class_zero():
    write_ade20k("mine", "frame_", (0, 1, 2))
    assert load_first_label_row(open_dataset("mine")) == [0, 1, 2]


def test_ade20k_classes_match_full_and_shortened_published_names(shared_data):
    write_ade20k("ade")
    rows = (shared_data / "ade20k-classes.txt").read_text().splitlines()[1:]
    published_names, dataset = [row.split("\t")[4] for row in rows], open_dataset("ade")
    assert tuple(name.split(",")[0].strip() for name in published_names) == ade20k.CLASSES
    require_same_classes(published_names, dataset)
    names = [name.replace("television", "television receiver") for name in ade20k.CLASSES]
    require_same_classes(names, dataset)
    names[58], names[130] = names[130], names[58]
    with pytest.raises(EdgesegError, match="Class 58 is 'screen'"):
        require_same_classes(names, dataset)


def write_cityscapes(suffix, values, images="leftImg8bit", masks="gtFine"):
    for split in ("train", "val", "test"):
        name = f"{split}/ulm/ulm_000000_000019"
        write_sample(
            f"{images}/{name}_leftImg8bit.png", f"{masks}/{name}_gtFine_{suffix}.png", values
        )
        write_image(Path(f"{masks}/{name}_gtFine_color.png"), np.zeros((1, 1, 3), np.uint8))


def test_cityscapes_label_ids_map_to_19_classes():
    directories = (f"{name}_trainvaltest/{name}" for name in ("leftImg8bit", "gtFine"))
    write_cityscapes("labelIds", range(34), *directories)
    dataset = open_dataset(".")
    labels = load_first_label_row(dataset)
    assert [label for label in labels if label != IGNORE] == list(range(19))
    class_names = [dataset.classes[labels[value]] for value in (7, 17, 24, 26, 33)]
    assert class_names == ["road", "pole", "person", "car", "bicycle"]


def test_cityscapes_train_ids_are_not_remapped_twice():
    write_cityscapes("labelTrainIds", [0, 7, 18, 255])
    assert load_first_label_row(open_dataset(".")) == [0, 7, 18, IGNORE]


def test_cityscapes_without_masks_names_archive_to_unpack():
    write_cityscapes("instanceIds", [0])
    with pytest.raises(EdgesegError, match="gtFine_trainvaltest"):
        open_dataset(".")
