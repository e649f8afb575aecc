"""A thin layer over the CUDA driver, through cuda-bindings or PyCUDA, and edgeseg's kernels.

NVIDIA's cuda.core is not used, although it installs on JetPack 6. It works only with cuda-bindings,
so PyCUDA would still need this layer's graphs, DLPack exchange and memory pool. Its
`Device.set_current()` also replaces the calling thread's context, which this layer must restore
after every call.
"""

import importlib
import os
from collections.abc import Callable
from typing import Any

from edgeseg.errors import BackendUnavailableError, EdgesegError
from edgeseg.runtime.cuda.bindings import BindingsDevice
from edgeseg.runtime.cuda.device import Device, load_driver
from edgeseg.runtime.cuda.pycuda import PyCudaDevice

LIBRARY_VARIABLE = "EDGESEG_CUDA"
# The driver module and the Device class of each library, in order of preference.
LIBRARIES: dict[str, tuple[str, Callable[[Any], Device]]] = {
    "cuda-bindings": ("cuda.bindings.driver", BindingsDevice),
    "pycuda": ("pycuda.driver", PyCudaDevice),
}


def open_device() -> Device:
    """Open the first visible GPU with the library that EDGESEG_CUDA names, if any."""
    load_driver()
    requested = os.getenv(LIBRARY_VARIABLE)
    if requested and requested not in LIBRARIES:
        raise EdgesegError(
            f"{LIBRARY_VARIABLE}={requested} is not a CUDA library.",
            f"Set it to {' or '.join(LIBRARIES)}, or unset it.",
        )
    names = [requested] if requested else list(LIBRARIES)
    for module, device_class in map(LIBRARIES.__getitem__, names):
        try:
            driver = importlib.import_module(module)
        except ImportError:
            continue
        return device_class(driver)
    raise BackendUnavailableError(
        f"A GPU back end needs {' or '.join(names)}.",
        "Install edgeseg with the [gpu], [jetson] or [pycuda] extra.",
    )
