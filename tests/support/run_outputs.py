"""Helpers for the tests of `run`'s outputs."""

import json
import resource
from contextlib import contextmanager
from pathlib import Path

import av
import PIL.Image
from rosbags.highlevel import AnyReader


@contextmanager
def limit_file_size(byte_count):
    """A write past `size` bytes in any one file fails, as it does on a full disk."""
    previous_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous_limits)


def read_messages(path, topic="/edgeseg/mask"):
    with AnyReader([Path(path)]) as bag:
        return [bytes(data) for _, _, data in bag.messages(bag.topics[topic].connections)]


def count_frames(name):
    """Decode every frame of an output, without edgeseg's own readers."""
    path = Path(name)
    if path.suffix == ".bag" or (path / "metadata.yaml").exists():
        return len(read_messages(path))
    if path.is_dir():
        return len([PIL.Image.open(image_path).tobytes() for image_path in path.glob("0*")])
    if path.suffix == ".jsonl":
        return len([json.loads(line) for line in path.read_text().splitlines()])
    with av.open(name) as container:
        return len(list(container.decode()))
