"""The outputs of `run`, after a normal end and after a failure."""

import json
import signal
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import PIL.Image
import pytest

from edgeseg import EdgesegError, run
from edgeseg.imaging.image_files import write_image
from edgeseg.runtime.streaming.sinks.video import VideoWriter
from edgeseg.runtime.streaming.sources import open_source
from tests.support.cameras import Camera, wait_until
from tests.support.paths import list_tree
from tests.support.run_outputs import limit_file_size
from tests.support.videos import read_frame_images, write_video


@pytest.fixture
def noise_video():
    frames = np.random.default_rng(0).integers(256, size=(120, 96, 128, 3), dtype=np.uint8)
    return write_video(Path("noise.mp4"), frames, Fraction(10))


@pytest.mark.slow
def test_side_by_side_concatenates_frame_and_overlay(segment, clip):
    frame = read_frame_images(clip)[0]
    run(segment, clip, "out.png", side_by_side=True, legend=False, frames=1)
    expected = np.hstack([frame, segment(frame).overlay(frame)])
    np.testing.assert_array_equal(read_frame_images("out.png")[0], expected)


@pytest.mark.slow
def test_jsonl_has_time_and_shares_of_each_frame(cli_run, segment, clip):
    assert cli_run(clip, "--jsonl", "out/lines.jsonl").code == 0
    lines = map(json.loads, Path("out/lines.jsonl").read_text().splitlines())
    for frame_index, (line, result) in enumerate(zip(lines, segment.stream(clip), strict=True)):
        assert (line["frame"], line["time"]) == (frame_index, frame_index / 25)
        expected_shares = {name: fraction for name, fraction in result.shares.items() if fraction}
        assert line["shares"] == pytest.approx(expected_shares, rel=1e-4)
    assert "must end in .jsonl" in cli_run(clip, "--jsonl", "notes.txt").error
    assert "same name" in cli_run(clip, "--masks", "same", "-o", "same").error


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.mp4", "out.mkv"])
def test_full_disk_leaves_playable_video(segment, noise_video, name):
    with limit_file_size(300_000), pytest.raises(EdgesegError, match=f"{name}: File too large"):
        run(segment, noise_video, name)
    with av.open(name) as video:
        assert 20 < len(list(video.decode())) < 120
    assert list_tree() == ["noise.mp4", name]


@pytest.mark.slow
def test_full_disk_leaves_complete_lines_masks_and_existing_video(segment, noise_video):
    Path("out.mp4").write_bytes(b"earlier")
    with limit_file_size(1000), pytest.raises(EdgesegError, match="jsonl: File too large"):
        run(segment, noise_video, jsonl="a.jsonl")
    for outputs in ({"output": "out.mp4"}, {"masks": "masks"}):
        with limit_file_size(100), pytest.raises((EdgesegError, OSError), match="File too large"):
            run(segment, noise_video, **outputs, overwrite=True)
    assert [json.loads(line)["frame"] for line in Path("a.jsonl").read_text().splitlines()][1] == 1
    assert Path("out.mp4").read_bytes() == b"earlier"
    assert list_tree() == ["a.jsonl", "noise.mp4", "out.mp4"]


@pytest.mark.slow
def test_sigterm_leaves_a_playable_video_and_its_masks(tiny_model):
    with Camera("http") as camera:
        options = ["--model", tiny_model, "-o", "out.mp4", "--masks", "masks", "--json"]
        command = [sys.executable, "-m", "edgeseg", "run", camera.url, *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            wait_until(lambda: len(list(Path().glob("masks/*.png"))) > 5)
            process.send_signal(signal.SIGTERM)
            assert json.loads(process.communicate()[0])["frames"] > 5
    assert len(read_frame_images("out.mp4")) == len(read_frame_images("masks")) > 5


@pytest.mark.slow
def test_source_metadata_is_not_copied_to_outputs(segment, clip):
    with av.open(clip) as source, av.open("tagged.mp4", "w") as tagged:
        tagged.metadata.update(location="+48.8577+002.2950/", title="private")
        stream = tagged.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                tagged.mux(packet)
    exif = PIL.Image.Exif()
    exif[0x010E], exif[0x8825] = "private", {1: "N"}
    PIL.Image.new("RGB", (64, 64)).save("tagged.jpg", exif=exif)
    for suffix in (".mp4", ".jpg"):
        assert b"private" in Path(f"tagged{suffix}").read_bytes()
        content = run(segment, f"tagged{suffix}", f"out{suffix}").output.read_bytes()
        assert not any(tag in content for tag in (b"private", b"loci", b"\xa9xyz", b"Exif"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["2024.05.01/", "existing.dir"])
def test_overlay_directory_name_may_contain_a_dot(cli_run, clip, name):
    Path("existing.dir").mkdir()
    assert cli_run(clip, "-o", name, "--frames", 2).code == 0
    assert sorted(path.name for path in Path(name).iterdir()) == ["00000000.jpg", "00000001.jpg"]


@pytest.mark.slow
@pytest.mark.parametrize("parameter", ["output", "masks", "jsonl", "bag"])
def test_empty_output_path_is_rejected(segment, clip, parameter):
    with pytest.raises(EdgesegError, match=f"{parameter} is an empty string"):
        run(segment, clip, **{parameter: ""})
    assert list_tree() == []


@pytest.mark.slow
def test_image_format_error_names_the_output(segment, clip):
    with pytest.raises(EdgesegError, match=r"The format of out\.mpo cannot store"):
        run(segment, clip, "out.mpo", frames=1)
    assert list_tree() == []


def test_empty_model_option_does_not_select_the_default(cli, clip):
    assert "model" in cli("run", clip, "--model", "").error
    assert list_tree() == []


@pytest.mark.slow
def test_frame_limit_reports_only_the_decode_errors_before_it(cli_run):
    for index in range(5):
        write_image(Path(f"in/{index}.jpg"), np.zeros((8, 8, 3), np.uint8))
    Path("in/2.jpg").write_bytes(b"not a JPEG")
    assert cli_run("in", "--masks", "two", "--frames", 2).code == 0
    error = cli_run("in", "--masks", "three", "--frames", 3).error
    assert "2.jpg" in error and "holds 3 frames" in error


@pytest.mark.slow
def test_concurrent_runs_choose_different_names(segment, clip):
    def start_second_run(task, frame_count, total):
        if frame_count == 1:
            assert run(segment, clip, frames=2).output == Path("clip-overlay-2.mp4")

    assert len(read_frame_images(run(segment, clip, progress=start_second_run).output)) == 12
    assert len(read_frame_images("clip-overlay-2.mp4")) == 2


def test_timestamp_discontinuity_advances_video_by_one_frame():
    with VideoWriter(Path("out.mp4"), Fraction(10)) as video:
        for tenths in (5, 6, 8, 0, 1, 10**8, 10**8 + 2):
            video.write(np.zeros((16, 16, 3), np.uint8), Fraction(tenths, 10))
    assert [10 * frame.time for frame in open_source("out.mp4")] == [0, 1, 3, 4, 5, 6, 8]
