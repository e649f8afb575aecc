"""The module names of edgeseg's dependencies, and a way to hide a module from a library."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

REQUIRED_MODULES = (
    "numpy",
    "cv2",
    "numba",
    "onnx",
    "av",
    "PIL",
    "filelock",
    "msgspec",
    "platformdirs",
    "rich",
    "simplejpeg",
)
_TRAIN_MODULES = (
    "torch safetensors onnxscript onnx_ir jinja2 pydantic tensorboard huggingface_hub tomli "
    "pycocotools yaml"
)
# The optional dependency group of pyproject.toml that installs each module.
EXTRA_BY_MODULE = {**dict.fromkeys(_TRAIN_MODULES.split(), "train"), "rosbags": "bags"}


@contextmanager
def hide_module(name: str) -> Iterator[None]:
    """Make `import name` raise ImportError inside the block, so that a library skips it.

    A module that is already imported stays visible, since other threads may be using it.
    """
    if name in sys.modules:
        yield
        return
    sys.modules[name] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules[name]
