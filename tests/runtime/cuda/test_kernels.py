"""The CUDA kernels, compiled by NVRTC, and run on the host for comparison with the CPU path."""

import math

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgeseg import Size
from edgeseg.errors import BackendUnavailableError
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.imaging.preprocess import get_mask_dtype, preprocess_frame
from edgeseg.runtime.cuda import kernels
from edgeseg.runtime.cuda.nvrtc import compile_cubin
from edgeseg.runtime.upsample import upsample_argmax, upsample_confidence
from tests.support import host_kernels

GUARD = 99
sizes = st.builds(Size, st.integers(1, 70), st.integers(1, 70))


@pytest.mark.parametrize("capability", [(8, 7), (9, 0), (11, 0)])
def test_kernels_compile_for_orin_hopper_and_thor(capability):
    cubin = compile_cubin(kernels.SOURCE_PATH.read_text(), capability)
    assert cubin.startswith(b"\x7fELF")
    assert all(f".text.{name}\0".encode() in cubin for name in kernels.KERNEL_NAMES.values())


def test_unsupported_compute_capability_is_named_in_error():
    with pytest.raises(BackendUnavailableError, match="cannot compile for sm_20"):
        compile_cubin(kernels.SOURCE_PATH.read_text(), (2, 0))


def allocate_with_guards(shape, dtype):
    """Return an array that has 32 guard elements on each side."""
    return np.full(math.prod(shape) + 64, GUARD, dtype)[32:-32].reshape(shape)


def launch_and_check_guards(arguments, size, *outputs):
    host_kernels.launch(arguments, math.ceil(math.prod(size) / 32), 32)
    for output in outputs:
        assert (output.base[:32] == GUARD).all()
        assert (output.base[-32:] == GUARD).all()


LAYOUTS = {
    "contiguous": lambda frame: frame,
    "padded": lambda frame: np.concatenate([frame, frame], 1)[:, : frame.shape[1]],
    "backwards": lambda frame: np.flip(np.flip(frame).copy()),
    "planar": np.asfortranarray,
}


@pytest.mark.parametrize("pixel_format", PIXEL_FORMATS.values(), ids=PIXEL_FORMATS)
@given(frame_size=sizes, size=sizes, layout=st.sampled_from(list(LAYOUTS)))
def test_resize_frame_matches_opencv_within_rounding(pixel_format, frame_size, size, layout):
    width, height = (side + side % 2 if pixel_format.chroma else side for side in frame_size)
    width, height = (
        max(3, side) if pixel_format.red_position else side for side in (width, height)
    )
    rows = height * 3 // 2 if pixel_format.chroma == "semi_planar" else height
    shape = (rows, width, pixel_format.channels) if pixel_format.channels > 1 else (rows, width)
    frame = LAYOUTS[layout](np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8))
    image = allocate_with_guards((size.height, size.width, 3), np.uint8)
    source = frame.ctypes.data, frame.strides, pixel_format.get_frame_size(frame.shape)
    launch_and_check_guards(
        kernels.build_resize_arguments(*source, pixel_format, image.ctypes.data, size), size, image
    )
    expected = preprocess_frame(pixel_format.to_bgr(frame), size)
    assert np.abs(image.astype(int) - expected).max() <= (2 if pixel_format.chroma else 1)


def run_argmax(logits):
    logits_copy, argmax_indices = (
        allocate_with_guards(logits.shape, np.float32),
        allocate_with_guards(logits.shape[1:], np.int32),
    )
    nonfinite_flag = np.zeros(1, np.int32)
    pointers = (
        array.ctypes.data for array in (logits, logits_copy, argmax_indices, nonfinite_flag)
    )
    launch_and_check_guards(
        kernels.ArgmaxArguments(*pointers, len(logits), logits[0].size, 7),
        argmax_indices.shape,
        logits_copy,
        argmax_indices,
    )
    return logits_copy, argmax_indices, nonfinite_flag[0]


@given(
    grid=st.builds(Size, st.integers(1, 9), st.integers(1, 9)),
    size=sizes,
    class_count=st.sampled_from([2, 3, 11, 150, 256, 257, 300]),
    with_confidence=st.booleans(),
)
def test_upsample_argmax_matches_cpu_mask_and_confidence(grid, size, class_count, with_confidence):
    rng = np.random.default_rng(0)
    logits = rng.normal(-50, 3, (class_count, grid.height, grid.width)).astype(np.float32)
    logits[-1, :, : grid.width // 2] += 20  # Creates uniform cells as well as boundary cells.
    logits_copy, argmax_indices, nonfinite_flag = run_argmax(logits)
    mask, confidence = (
        allocate_with_guards(size[::-1], get_mask_dtype(class_count)),
        allocate_with_guards(size[::-1], np.float32),
    )
    pointers = [array.ctypes.data for array in (logits_copy, argmax_indices, mask)]
    target = confidence.ctypes.data if with_confidence else None
    launch_and_check_guards(
        kernels.UpsampleArgmaxArguments(*pointers, target, class_count, *grid, *size),
        size,
        mask,
        confidence,
    )
    expected = upsample_confidence(logits, size) if target else GUARD
    assert nonfinite_flag == 0
    assert (mask != upsample_argmax(logits, size)).sum() <= 1  # Allows one float32 tie.
    np.testing.assert_allclose(confidence, expected, atol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_argmax_flags_a_single_nonfinite_logit(value):
    logits = np.zeros((3, 5, 7), np.float32)
    logits[1, 4, 6] = value
    assert run_argmax(logits)[2] == 7


@given(grid=sizes, size=sizes)
def test_resize_nearest_matches_opencv(grid, size):
    source_mask = np.random.default_rng(0).integers(256, size=grid[::-1], dtype=np.uint8)
    mask = allocate_with_guards(size[::-1], np.uint8)
    launch_and_check_guards(
        kernels.ResizeNearestArguments(source_mask.ctypes.data, mask.ctypes.data, *grid, *size),
        size,
        mask,
    )
    # Skip the centres that lie exactly between two pixels, where OpenCV may take either.
    rows, columns = (
        (2 * np.arange(target_length) + 1) * source_length % (2 * target_length) != 0
        for source_length, target_length in zip(grid[::-1], size[::-1], strict=True)
    )
    expected = cv2.resize(source_mask, size, interpolation=cv2.INTER_NEAREST_EXACT)
    np.testing.assert_array_equal(mask[rows][:, columns], expected[rows][:, columns])
