"""These tests load a simulated libcuda.so.1, so they must run in a process of their own."""

import gc
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

from edgeseg import Segmenter
from edgeseg.runtime.backends.tensorrt import library as tensorrt_library
from edgeseg.runtime.cuda import kernels
from edgeseg.runtime.cuda.nvrtc import compile_cubin
from tests.simulated import fake_pycuda
from tests.simulated.driver import Driver, Library
from tests.simulated.fake_tensorrt import FakeTensorRt


@pytest.fixture(scope="session")
def libcuda(tiny_model, batched_model):
    """Load the library after the exports, which must not find a GPU."""
    # Compile first: once a driver is loaded, NVRTC calls private functions that are not simulated.
    compile_cubin(kernels.SOURCE_PATH.read_text(), (8, 7))
    if not (pycuda := importlib.util.find_spec("pycuda")):
        sys.modules.update(fake_pycuda.create_modules())
        return Library()
    (extension,) = Path(pycuda.origin).parent.glob("_driver*.so")
    symbols = subprocess.check_output(["nm", "-Du", extension], text=True).split()
    return Library(symbol.partition("@")[0] for symbol in symbols if symbol.startswith("cu"))


@pytest.fixture(scope="session")
def cpu(tiny_model):
    with Segmenter(tiny_model, "onnxruntime") as segmenter:
        yield segmenter


@pytest.fixture(scope="session")
def batched_cpu(batched_model):
    with Segmenter(batched_model, "onnxruntime") as segmenter:
        yield segmenter


@pytest.fixture
def driver(libcuda, monkeypatch, request, empty_cache):
    """A new driver. The test must leave no violation, live resource or current context."""
    cuda_library = getattr(request, "param", "cuda-bindings")
    monkeypatch.setenv("EDGESEG_CUDA", cuda_library)
    libcuda.driver = driver = Driver()
    driver.tensorrt = FakeTensorRt(driver)
    monkeypatch.setitem(sys.modules, "tensorrt", driver.tensorrt)
    tensorrt_library.import_tensorrt.cache_clear()
    gc.freeze()  # The collection below then scans only the test's own objects.
    yield driver
    gc.collect()
    gc.unfreeze()
    assert not driver.violations, driver.violations[0]
    assert [kind for kind, _ in driver.live_handles.values()] == []
    assert not +driver.context_depths
    assert cuda_library == "pycuda" or not driver.retain_count
