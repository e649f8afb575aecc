"""What `run` does with outputs that exist, or that another run is writing."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edgeseg import EdgesegError, run
from edgeseg.imaging.image_files import write_image
from tests.support.paths import list_tree
from tests.support.run_outputs import count_frames

pytestmark = pytest.mark.slow

OUTPUTS = [
    ("output", "out.mp4"),
    ("output", "out.mkv"),
    ("output", "overlays"),
    ("masks", "masks"),
    ("jsonl", "out.jsonl"),
    ("bag", "out.bag"),
    ("bag", "ros2"),
]


def read_tree():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("parameter", "name"), OUTPUTS)
def test_existing_output_is_replaced_only_with_overwrite(segment, clip, parameter, name):
    output = {parameter: name}
    run(segment, clip, **output, frames=3)
    for path in read_tree():
        path.chmod(0o640)
    Path("corrupt.png").write_bytes(b"not a PNG")
    expected_tree = read_tree()
    with pytest.raises(EdgesegError, match="overwrite"):
        run(segment, clip, **output)
    with pytest.raises(EdgesegError, match=r"corrupt\.png"):
        run(segment, "corrupt.png", **output, overwrite=True)
    assert read_tree() == expected_tree
    Path("corrupt.png").unlink()
    run(segment, clip, **output, frames=2, overwrite=True)
    assert count_frames(name) == 2
    assert {path.stat().st_mode & 0o777 for path in read_tree()} == {0o640}


@pytest.mark.parametrize(("parameter", "name"), OUTPUTS)
def test_output_in_use_is_rejected_even_with_overwrite(segment, clip, parameter, name):
    link_path = Path("link").with_suffix(Path(name).suffix)
    link_path.symlink_to(name)

    def start_second_run(task, frame_count, total):
        if frame_count == 1:
            with pytest.raises(EdgesegError, match="Another run is writing"):
                run(segment, clip, **{parameter: name}, overwrite=True)

    run(segment, clip, **{parameter: link_path}, frames=2, progress=start_second_run)
    assert link_path.is_symlink()
    assert count_frames(name) == 2


@pytest.mark.parametrize(("parameter", "name"), [*OUTPUTS, ("output", "out.png")])
def test_run_that_fails_before_first_frame_leaves_no_file(segment, parameter, name):
    Path("corrupt.png").write_bytes(b"not a PNG")
    with pytest.raises(EdgesegError, match=r"corrupt\.png"):
        run(segment, "corrupt.png", **{parameter: f"new/{name}"})
    assert list_tree() == ["corrupt.png"]


def test_overwrite_option_replaces_an_image(cli_run, clip):
    Path("out.png").write_bytes(b"earlier")
    assert "--overwrite" in cli_run(clip, "-o", "out.png", "--frames", 1).error
    assert cli_run(clip, "-o", "out.png", "--frames", 1, "--overwrite").code == 0
    assert Path("out.png").read_bytes().startswith(b"\x89PNG")


def test_overwrite_keeps_other_files_in_a_directory(segment, clip):
    run(segment, clip, masks="masks", bag="ros2", frames=2)
    shutil.copy("masks/00000001.png", "masks/00000009.png")  # as after dropped frames
    other_paths = ["masks/20240501.png", "masks/00000001.jpg", "masks/label.png", "ros2/notes.txt"]
    for path in other_paths:
        Path(path).write_text("other")
    run(segment, clip, masks="masks", bag="ros2", frames=1, overwrite=True)
    written_paths = ["masks/00000000.png", "ros2/metadata.yaml", "ros2/ros2.db3"]
    assert sorted(map(str, read_tree())) == sorted(other_paths + written_paths)
    assert {Path(path).read_text() for path in other_paths} == {"other"}


@pytest.mark.parametrize("names", [["metadata.yaml", "drive_0.db3"], ["photo.jpg"]])
def test_overwrite_rejects_a_bag_directory_with_other_data(segment, clip, names):
    Path("drive").mkdir()
    for name in names:
        Path("drive", name).write_text("other")
    with pytest.raises(EdgesegError, match="never overwritten"):
        run(segment, clip, bag="drive", overwrite=True)
    assert read_tree() == {Path("drive", name): b"other" for name in names}


def test_overwrite_never_replaces_an_input(segment, clip):
    shutil.copy(clip, "in.mp4")
    run(segment, clip, bag="ros2", frames=1)
    for name in ("images/a.png", "hidden/.a.png"):
        write_image(Path(name), np.zeros((8, 8, 3), np.uint8))
    expected_tree = read_tree()
    for source, output in [
        ("in.mp4", {"output": "in.mp4"}),
        ("images", {"masks": "images"}),
        ("hidden/.a.png", {"masks": "hidden"}),
        ("ros2", {"bag": "ros2"}),
    ]:
        with pytest.raises(EdgesegError, match="Inputs are never overwritten"):
            run(segment, source, **output, overwrite=True)
    assert read_tree() == expected_tree
