"""Outputs stay readable when a run is killed, loses power or cannot write."""

import errno
import os
import subprocess
import sys
import threading
from contextlib import closing
from fractions import Fraction
from pathlib import Path

import apsw
import numpy as np
import pytest
from rosbags import rosbag1
from rosbags.typesys import Stores, get_typestore

from edgeseg import EdgesegError, run
from edgeseg.output_file import OutputFile
from edgeseg.runtime.streaming.sinks import sync
from edgeseg.runtime.streaming.sinks.ros1_bag import Ros1BagWriter
from edgeseg.runtime.streaming.sinks.ros2_bag import Ros2BagWriter, claim_ros2_bag
from tests.support.run_outputs import count_frames, limit_file_size, read_messages
from tests.support.videos import write_video

# Each thread reports its frames, at most 20 a second, and blocks after the last.
KILLED_SCRIPT = """
import sys, threading, time
from edgeseg import Segmenter, run

def report_progress(task, frame_count, total):
    time.sleep(0.05)
    if frame_count == 70:
        print("ready", flush=True)
        threading.Event().wait()

with Segmenter(sys.argv[1], "onnxruntime") as segmenter:
    for outputs in (
        {"output": "out.mp4", "bag": "out.bag"},
        {"output": "out.mov", "bag": "ros2"},
        {"output": "out.mkv", "jsonl": "out.jsonl", "masks": "masks"},
    ):
        keywords = {**outputs, "progress": report_progress}
        threading.Thread(target=run, args=(segmenter, "in.mp4"), kwargs=keywords).start()
    threading.Event().wait()
"""


def add_connection(writer):
    return writer.add_connection(
        "/data", "std_msgs/msg/String", typestore=get_typestore(Stores.LATEST)
    )


@pytest.mark.slow
def test_sigkill_loses_only_the_last_seconds_of_every_output(tiny_model, segment):
    write_video(Path("in.mp4"), [np.zeros((32, 32, 3), np.uint8)] * 80, Fraction(20))
    command = [sys.executable, "-c", KILLED_SCRIPT, tiny_model]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        ready_lines = [process.stdout.readline() for _ in range(3)]
        process.kill()
    assert b"".join(ready_lines).count(b"ready") == 3
    for name in ("out.mp4", "out.mov", "out.mkv", "out.bag", "ros2", "out.jsonl", "masks"):
        assert 20 <= count_frames(name) <= 70, name
    for name in ("out.mp4", "out.mov", "out.mkv", "out.bag", "ros2"):
        assert run(segment, name, jsonl=f"{name}.jsonl").frames == count_frames(name)
    run(segment, "in.mp4", "out.mp4", "masks", bag="ros2", frames=1, overwrite=True)
    assert [count_frames(name) for name in ("out.mp4", "masks", "ros2")] == [1, 1, 1]


@pytest.mark.parametrize("name", ["out.bag", "ros2"])
def test_bag_holds_its_last_checkpoint_at_every_write_and_sync(name, monkeypatch):
    rng, messages, stored_count = np.random.default_rng(0), [], 0

    def check_bag(*_):
        if stored_count:
            actual_messages = read_messages(name, "/data")
            assert len(actual_messages) >= stored_count
            assert actual_messages == messages[: len(actual_messages)]

    monkeypatch.setattr(os, "fsync", check_bag)
    is_ros1 = name.endswith(".bag")
    claim = OutputFile(name) if is_ros1 else claim_ros2_bag(Path(name), False, [])
    with claim as output, closing(sync.BackgroundSync()) as background_sync:
        writer = Ros1BagWriter(output, background_sync) if is_ros1 else Ros2BagWriter(output)
        connection = add_connection(writer)
        # The larger messages overflow SQLite's cache and the gap before the ROS 1 index.
        for size in [10, *rng.choice([10, 30_000, 1_200_000], 24, p=[0.4, 0.4, 0.2])]:
            messages.append(rng.bytes(size))
            writer.write(connection, len(messages), messages[-1])
            check_bag()
            if not stored_count or rng.random() < 0.2:
                writer.prepare_checkpoint()()
                stored_count = len(messages)
        writer.close()
        writer.abort()
    assert read_messages(name, "/data") == messages


def test_closed_ros1_bag_equals_that_of_the_unmodified_writer():
    with OutputFile("actual.bag") as output, closing(sync.BackgroundSync()) as background_sync:
        actual_writer = Ros1BagWriter(output, background_sync)
        with rosbag1.Writer("expected.bag") as expected_writer:
            for writer in (actual_writer, expected_writer):
                connection = add_connection(writer)
                for timestamp in range(1, 4):
                    writer.write(connection, timestamp, bytes(2**20))
                    actual_writer.prepare_checkpoint()()
        actual_writer.close()
        actual_writer.abort()
    assert Path("actual.bag").read_bytes() == Path("expected.bag").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.bag", "ros2"])
def test_write_error_leaves_bag_at_its_last_checkpoint(segment, name, monkeypatch):
    monkeypatch.setattr(sync, "SYNC_INTERVAL_SECONDS", 0)
    write_video(Path("in.mp4"), [np.zeros((240, 320, 3), np.uint8)] * 40)
    with limit_file_size(2_000_000), pytest.raises(EdgesegError, match=f"{name}: File too large"):
        run(segment, "in.mp4", bag=name)
    assert 1 <= count_frames(name) < 27
    assert not list(Path().rglob(".*"))


@pytest.mark.parametrize("name", ["out.mp4", "out.mov"])
@pytest.mark.parametrize("missing_byte_count", [1, 300])
def test_write_error_in_video_index_keeps_every_frame(name, missing_byte_count):
    images = [np.zeros((32, 32, 3), np.uint8)] * 40
    file_size = write_video(Path(f"complete-{name}"), images).stat().st_size
    with limit_file_size(file_size - missing_byte_count), pytest.raises(OSError, match="too large"):
        write_video(Path(name), images)
    assert count_frames(name) == 40


def test_sync_error_does_not_truncate_finalized_video(monkeypatch):
    def fail_sync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fail_sync)
    monkeypatch.setattr(sync, "SYNC_INTERVAL_SECONDS", 0)
    with pytest.raises(OSError, match="Input/output"):
        write_video(Path("out.mp4"), [np.zeros((32, 32, 3), np.uint8)] * 40)
    assert count_frames("out.mp4") >= 2  # The error surfaces after the frame that starts the sync.


@pytest.mark.slow
@pytest.mark.parametrize("bag_name", ["out.bag", "ros2"])
def test_every_output_is_synced_on_a_background_thread(segment, clip, bag_name, monkeypatch):
    suffixes_by_thread = {}

    def record_sync(descriptor):
        thread_name = threading.current_thread().name.partition("_")[0]
        suffix = Path(f"/proc/self/fd/{descriptor}").readlink().suffix
        suffixes_by_thread.setdefault(thread_name, set()).add(suffix)

    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(sync, "SYNC_INTERVAL_SECONDS", 0)
    run(segment, clip, "out.mp4", "out.masks", jsonl="out.jsonl", bag=bag_name, frames=2)
    expected_suffixes = {".mp4", ".masks", ".jsonl", Path(bag_name).suffix or ".db3"}
    assert suffixes_by_thread["edgeseg-sync"] >= expected_suffixes
    assert "MainThread" not in suffixes_by_thread


@pytest.mark.slow
@pytest.mark.parametrize("name", ["take#1", "take?1", "drive #2/out", "my%20drive/out"])
def test_ros2_bag_path_may_contain_uri_metacharacters(segment, clip, name):
    run(segment, clip, bag=name, frames=2)
    with closing(apsw.Connection(f"{name}/{Path(name).name}.db3")) as database:
        assert database.pragma("integrity_check") == "ok"
        assert database.execute("SELECT count(*) FROM messages").get == 3  # with the labels
    assert len([path for path in Path().rglob("*") if path.is_file()]) == 2
