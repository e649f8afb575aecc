"""Segmentation transformers, from labelled images to a robot."""

import importlib
from typing import TYPE_CHECKING

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Windows

if TYPE_CHECKING:
    from edgeseg.data.checks.report import check_data
    from edgeseg.evaluation.evaluator import evaluate
    from edgeseg.export.exporter import export_model
    from edgeseg.runtime.diagnostics.bench import bench
    from edgeseg.runtime.diagnostics.doctor import examine
    from edgeseg.runtime.engine import build_engine
    from edgeseg.runtime.result import Result
    from edgeseg.runtime.segmenter import Segmenter
    from edgeseg.runtime.streaming.pipeline import run
    from edgeseg.runtime.streaming.results import StreamResult
    from edgeseg.training.recipe import Recipe
    from edgeseg.training.recipe_loading import load_recipe
    from edgeseg.training.trainer import train

__version__ = "0.2.0.dev0"
__all__ = [
    "EdgesegError",
    "Recipe",
    "Result",
    "Segmenter",
    "Size",
    "StreamResult",
    "Windows",
    "bench",
    "build_engine",
    "check_data",
    "evaluate",
    "examine",
    "export_model",
    "load_recipe",
    "run",
    "train",
]

_MODULE_BY_NAME = {
    "Recipe": "training.recipe",
    "Result": "runtime.result",
    "Segmenter": "runtime.segmenter",
    "StreamResult": "runtime.streaming.results",
    "bench": "runtime.diagnostics.bench",
    "build_engine": "runtime.engine",
    "check_data": "data.checks.report",
    "examine": "runtime.diagnostics.doctor",
    "evaluate": "evaluation.evaluator",
    "export_model": "export.exporter",
    "load_recipe": "training.recipe_loading",
    "run": "runtime.streaming.pipeline",
    "train": "training.trainer",
}


def __getattr__(name: str) -> object:
    # Lazy imports: a robot has no PyTorch, and `edgeseg --help` must not load a heavy library.
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'edgeseg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"edgeseg.{_MODULE_BY_NAME[name]}"), name)
