"""Finding and selecting unlabelled frames for distillation."""

import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import EdgesegError, Size, run
from edgeseg.data.checks.duplicates import compute_thumbnail, find_near_duplicates
from edgeseg.data.checks.scan import scan_samples
from edgeseg.data.dataset import open_dataset
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.data.unlabelled.recordings import find_recordings
from edgeseg.data.unlabelled.selection import select_unlabelled_frames
from edgeseg.imaging.image_files import write_image
from edgeseg.progress import ignore_progress
from edgeseg.sampling import StreamSubsampler
from tests.support.videos import write_video

SIZE = Size(128, 64)


def render_scenes(seeds):
    return [SyntheticScene(seed, SIZE).load()[0] for seed in seeds]


def select_images(data, path, count=1000, topic=None):
    dataset = open_dataset(data)
    statistics = {
        name: scan_samples(split, 11, ignore_progress) for name, split in dataset.splits.items()
    }
    recordings = find_recordings(path, dataset)
    frames = select_unlabelled_frames(
        recordings, topic, statistics, lambda _: SIZE, count, ignore_progress
    )
    return [frame.load()[0] for frame in frames]


def identify_images(images, references):
    """Return the index in `references` of the near-duplicate of each image."""
    matches = find_near_duplicates(
        list(map(compute_thumbnail, references)), list(map(compute_thumbnail, images))
    )
    assert len(matches) == len(images)
    return [index for _, index in matches]


@pytest.fixture
def validation_image(synthetic_dataset):
    return open_dataset(synthetic_dataset).get_split("val")[0].load()[0]


def test_video_frames_around_validation_image_are_excluded(synthetic_dataset, validation_image):
    other_images = render_scenes(range(100, 104))
    # At 16 frames a second, only the first and last eight are over two seconds from it.
    video = (
        [other_images[0]] * 8
        + [other_images[1]] * 32
        + [validation_image]
        + [other_images[2]] * 32
        + [other_images[3]] * 8
    )
    selected = select_images(synthetic_dataset, write_video(Path("drive.mp4"), video, Fraction(16)))
    assert identify_images(selected, other_images) == [0, 0, 3, 3]


@pytest.mark.parametrize("recording_type", ["video", "images"])
def test_frames_between_validation_images_are_excluded(synthetic_dataset, recording_type):
    splits = open_dataset(synthetic_dataset).splits
    first, second = (sample.load()[0] for sample in splits["val"])
    labelled, other_images = splits["train"][0].load()[0], render_scenes(range(100, 103))
    frames = [labelled, other_images[0], first, other_images[1], second, other_images[2]]
    if recording_type == "video":
        path = write_video(Path("drive.mp4"), frames, Fraction(1, 5))
    else:
        for index, frame in enumerate(frames):
            write_image((path := Path("drive")) / f"{index}.png", frame)
    selected = select_images(synthetic_dataset, path)
    assert identify_images(selected, [*other_images, labelled]) == [3, 0, 2]


def test_frames_between_distant_validation_images_are_kept(synthetic_dataset):
    first, second = (sample.load()[0] for sample in open_dataset(synthetic_dataset).splits["val"])
    other_images = render_scenes(range(100, 103))
    # At one frame every 40 seconds, the two validation images give separate intervals.
    frames = [other_images[0], first, other_images[1], second, other_images[2]]
    video = write_video(Path("drive.mp4"), frames, Fraction(1, 40))
    assert identify_images(select_images(synthetic_dataset, video), other_images) == [0, 1, 2]


def test_test_split_images_without_labels_are_excluded(synthetic_dataset):
    data, images = shutil.copytree(synthetic_dataset, Path("data")), render_scenes(range(100, 102))
    write_image(data / "test" / "a.png", images[0])
    write_image(data / "spare" / "b.png", images[1])
    assert identify_images(select_images(data, data), images) == [1]


@pytest.mark.parametrize("name", ["run.json", "metadata.yaml"])
def test_unrelated_metadata_file_does_not_exclude_video(synthetic_dataset, clip, name):
    Path("drives/monday").mkdir(parents=True)
    shutil.copy(clip, "drives/monday")
    Path("drives/monday", name).write_text("{}")
    assert (
        len(select_images(synthetic_dataset, "drives"))
        == len(select_images(synthetic_dataset, "drives/monday"))
        == 3
    )


def test_video_of_only_validation_image_raises(synthetic_dataset, validation_image):
    video = write_video(Path("parked.mp4"), [validation_image] * 40, Fraction(4))
    with pytest.raises(EdgesegError, match="prevent data leakage"):
        select_images(synthetic_dataset, video)


def test_every_duplicate_of_validation_image_is_excluded(synthetic_dataset, validation_image):
    training_image = open_dataset(synthetic_dataset).get_split("train")[0].load()[0]
    images = {
        "raw/a.png": validation_image,
        "backup/a.jpg": validation_image,
        "b.png": np.roll(validation_image, 1, 1),
    }
    for name, image in (images | {"c.png": training_image}).items():
        write_image(Path("stills", name), image)
    selected = select_images(synthetic_dataset, "stills")
    assert identify_images(selected, [validation_image, training_image]) == [1]


def test_directory_search_skips_dataset_files_and_run_preview(synthetic_dataset, clip):
    data = shutil.copytree(synthetic_dataset, Path("all/data"))
    Path("all/monday").mkdir()
    shutil.copy(clip, "all/monday/clip.MP4")
    Path("all/monday/._clip.MP4").write_bytes(b"left by macOS")
    names = [f"stills/{index}.png" for index in range(5)]
    for name, image in zip(
        [*names, "run/predictions.png", "data/SegmentationObject/0.png"],
        render_scenes(range(100, 107)),
        strict=True,
    ):
        write_image(Path("all", name), image)
    Path("all/run/run.json").write_text("{}")
    assert [image.shape[1] for image in select_images(data, "all")] == [192] * 3 + [128] * 5
    assert [image.shape[1] for image in select_images(data, "all", count=2)] == [192, 128]


def test_truncated_recording_gives_readable_frames(synthetic_dataset, caplog):
    (image,) = render_scenes([500])
    # Noise gives each frame about the same index of bytes.
    frames = image // 2 + np.random.default_rng(0).integers(
        32, size=(24, *image.shape), dtype=np.uint8
    )
    content = write_video(Path("whole.mkv"), frames, Fraction(10)).read_bytes()
    Path("days").mkdir()
    Path("days/cut.mkv").write_bytes(content[: len(content) * 3 // 4])
    Path("days/notes.ts").write_text("let x = 1")
    frame_count = len(select_images(synthetic_dataset, "days"))
    assert 0 < frame_count < len(select_images(synthetic_dataset, "whole.mkv"))
    assert "cut.mkv is corrupt or cut short" in caplog.text
    assert "notes.ts cannot be opened" in caplog.text


@pytest.mark.slow
def test_bag_in_directory_is_read_by_topic(synthetic_dataset, segment, clip):
    Path("days").mkdir()
    run(segment, clip, bag="days/monday")
    assert len(select_images(synthetic_dataset, "days", topic="/edgeseg/mask")) == 3
    with pytest.raises(EdgesegError, match=r"Give (--)?topic"):
        select_images(synthetic_dataset, "days/monday", topic="/other")


@given(st.integers(0, 300), st.integers(1, 20))
def test_stream_subsampler_is_evenly_spaced_and_bounded(length, count):
    subsampler = StreamSubsampler(count)
    for index in range(length):
        subsampler.add_item(lambda index=index: index)
    assert min(length, count) <= len(subsampler.items) < 2 * count
    gaps = np.diff([*subsampler.items, length])
    assert len(set(gaps[:-1])) <= 1
    assert not length or gaps[-1] <= gaps[0]
