import subprocess
import sys
from pathlib import Path

import cv2
import numba
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from edgeseg import Size
from edgeseg.runtime.jit import compile_kernel
from edgeseg.runtime.upsample import upsample_argmax, upsample_confidence


def upsample_with_opencv(logits, size):
    return np.stack([cv2.resize(plane.astype(float), size) for plane in logits])


@given(
    shape=st.tuples(st.integers(1, 20), st.integers(1, 12), st.integers(1, 12)),
    size=st.builds(Size, st.integers(1, 90), st.integers(1, 90)),
    style=st.sampled_from(["noise", "smooth", "ties"]),
    seed=st.integers(0, 1000),
)
@example(shape=(300, 5, 7), size=Size(33, 21), style="noise", seed=0)
def test_mask_matches_bilinear_argmax_up_to_ties(shape, size, style, seed):
    logits = np.random.default_rng(seed).standard_normal(shape, np.float32)
    logits = {"noise": logits, "smooth": logits.cumsum(1).cumsum(2), "ties": logits.round()}[style]
    mask, full_logits = upsample_argmax(logits, size), upsample_with_opencv(logits, size)
    assert mask.shape == (size.height, size.width)
    assert mask.dtype == (np.uint8 if shape[0] <= 256 else np.uint16)
    selected_logits = np.take_along_axis(full_logits, mask[None].astype(int), 0)[0]
    np.testing.assert_allclose(selected_logits, full_logits.max(0), atol=1e-5)


def test_cell_interior_can_have_a_class_that_no_corner_has():
    logits = np.array([[[1, -1]], [[-1, 1]], [[0.6, 0.6]]], np.float32)
    assert upsample_argmax(logits, Size(8, 1)).tolist() == [[0, 0, 0, 2, 2, 1, 1, 1]]


def test_confidence_matches_maximum_softmax_probability():
    logits = 30 * np.random.default_rng(0).standard_normal((5, 6, 8), np.float32)
    exponentials = np.exp(upsample_with_opencv(logits, Size(50, 31)))
    expected = exponentials.max(0) / exponentials.sum(0)
    np.testing.assert_allclose(upsample_confidence(logits, Size(50, 31)), expected, atol=1e-4)


def add_one(value):
    return value + 1


def load_kernel_and_count_cache_hits():
    kernel = compile_kernel(add_one)
    assert kernel(41) == 42
    return kernel.stats.cache_hits.total()


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-100],
        lambda content: content[:300] + bytes(200) + content[500:],  # Still a valid pickle.
    ],
    ids=["empty", "truncated", "zeroed"],
)
def test_damaged_numba_cache_is_rebuilt(corrupt, monkeypatch, tmp_path):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    assert load_kernel_and_count_cache_hits() == 0
    (path,) = tmp_path.rglob("*.nb?")
    path.write_bytes(corrupt(path.read_bytes()))
    assert load_kernel_and_count_cache_hits() == 0
    assert load_kernel_and_count_cache_hits() == 1


@pytest.mark.slow
def test_kernel_runs_beside_an_old_coverage_and_a_broken_scipy():
    Path("coverage.py").write_text("__version__ = '6.2'")  # It has no `types` module.
    Path("scipy.py").write_text("raise ValueError('numpy.dtype size changed')")
    program = (
        "from edgeseg.runtime.postprocess import warm_up_kernel; warm_up_kernel(3); "
        "import coverage; print(coverage.__version__)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "6.2\n"
