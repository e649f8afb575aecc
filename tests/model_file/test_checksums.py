"""Damaged checkpoints and model files, in the current format and in format 1."""

import random
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeseg import EdgesegError, Segmenter, starter
from edgeseg.imaging.image_files import read_image
from edgeseg.model_file.onnx_file import ModelFile
from edgeseg.models.checkpoint import load_checkpoint
from tests.support.paths import RELEASED

FORMAT_1_MODEL = RELEASED / "1" / "sasformer-int8.onnx"
CURRENT_FILES = [
    (RELEASED / "2" / "sasformer.safetensors", load_checkpoint),
    (RELEASED / "2" / "sasformer-int8.onnx", ModelFile.open),
]


def write_copy(path, content):
    copy_path = Path("damaged").with_suffix(path.suffix)
    copy_path.unlink(missing_ok=True)  # An earlier copy may still be memory-mapped.
    copy_path.write_bytes(content)
    return copy_path


def flip_bits(path, offsets, count):
    """Yield `count` copies of `path`, each with one bit flipped at one of `offsets`."""
    rng, original = random.Random(0), path.read_bytes()
    for _ in range(count):
        content = bytearray(original)
        content[rng.choice(offsets)] ^= 1 << rng.randrange(8)
        yield write_copy(path, content)


@pytest.mark.parametrize(("path", "open_file"), CURRENT_FILES)
def test_every_flipped_bit_is_rejected(path, open_file):
    content = path.read_bytes()
    marker_offsets = [content.index(text) for text in (b"checksum", b"format_version")]
    near_markers = [offset + step for offset in marker_offsets for step in range(-4, 20)]
    for offsets in (range(len(content)), near_markers):
        for damaged_path in flip_bits(path, offsets, 60):
            with pytest.raises(EdgesegError, match=damaged_path.name):
                open_file(damaged_path)


@pytest.mark.parametrize(("path", "open_file"), CURRENT_FILES)
def test_changed_version_does_not_skip_checksum(path, open_file):
    content = bytearray(path.read_bytes())
    content[content.index(b"2", content.index(b"format_version"))] = ord("1")
    with pytest.raises(EdgesegError, match="does not match its checksum"):
        open_file(write_copy(path, content))


@pytest.mark.parametrize("format_version", [1, 2])
def test_checkpoint_with_zeroed_block_is_rejected(cli, tiny_checkpoint, format_version):
    path = starter.CHECKPOINT if format_version == 1 else tiny_checkpoint
    content = bytearray(path.read_bytes())
    content[-200_000:-100_000] = bytes(100_000)
    error = cli("export", "--model", write_copy(path, content)).error
    assert "damaged.safetensors is corrupt" in error


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["openvino", "onnxruntime"])
def test_format_1_model_with_flipped_bit_is_rejected_or_gives_same_mask(backend):
    image = read_image(RELEASED / "1" / "image.png")

    def compute_mask(path):
        with Segmenter(path, backend) as segmenter:
            return segmenter(image).mask

    content, graph = FORMAT_1_MODEL.read_bytes(), onnx.load(FORMAT_1_MODEL).graph
    node_offsets = range(content.index(graph.initializer[0].SerializeToString()))
    expected_mask, rejected_count = compute_mask(FORMAT_1_MODEL), 0
    for offsets, count in ((node_offsets, 50), (range(len(content)), 8)):
        for damaged_path in flip_bits(FORMAT_1_MODEL, offsets, count):
            try:
                np.testing.assert_array_equal(compute_mask(damaged_path), expected_mask)
            except EdgesegError as error:
                assert damaged_path.name in str(error)
                rejected_count += 1
    assert rejected_count > 40


@pytest.mark.parametrize(
    ("original", "replacement", "part"),
    [
        (b"Gelu*", b"Celu*", "graph"),
        (b"pads@\x00", b"pads@\x01", "graph"),
        (b"linear\xa0\x01\x03", b"linear\xa0\x01\x02", "graph"),
        (b"\n\x06val_28", b"\n\x06val_38", "graph"),
        (b'"size": [128', b'"size": [120', "metadata"),
        (b'"gmacs"', b'"gmabs"', "metadata"),
        (b'"precision": "int8"', b'"precision": "int9"', "metadata"),
        (b"iVBORw0KGgoAAAANSUhEUgAA", b"iVBORw0KGgoAAAANSUhEUgAC", "metadata"),
    ],
)
def test_format_1_damage_is_found_before_a_backend_runs(original, replacement, part):
    content = FORMAT_1_MODEL.read_bytes().replace(original, replacement, 1)
    with pytest.raises(EdgesegError, match=f"there is damage in its {part}"):
        ModelFile.open(write_copy(FORMAT_1_MODEL, content))


def test_format_1_split_with_unused_output_is_not_damage():
    proto = onnx.load(FORMAT_1_MODEL)
    split = next(node for node in proto.graph.node if node.op_type == "Split")
    split.output.append("unused")
    split.attribute.remove(
        next(attribute for attribute in split.attribute if attribute.name == "num_outputs")
    )
    file = ModelFile.open(write_copy(FORMAT_1_MODEL, proto.SerializeToString()))
    assert file.output_shape == (1, 11, 16, 32)
