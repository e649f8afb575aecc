"""Calls in a child process."""

import importlib

import pytest

from edgeseg import EdgesegError
from edgeseg.parameters import use_flag_names
from edgeseg.runtime.diagnostics.isolation import call_in_subprocess

CHILD_SOURCE = """
import time
from edgeseg import Windows

def create_windows(short_side):
    Windows(short_side=short_side)

def report_progress(step_count, progress):
    for index in range(step_count):
        progress("Working", index, step_count)
        time.sleep(0.25)
    return "finished"
"""


@pytest.fixture
def child_module(tmp_path, monkeypatch):
    """A module that imports faster than this one, which needs pytest."""
    (tmp_path / "isolated_functions.py").write_text(CHILD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    return importlib.import_module("isolated_functions")


@pytest.mark.parametrize(
    ("uses_flags", "expected"), [(False, "short_side"), (True, "--short-side")]
)
def test_child_error_names_parameter_as_parent_does(child_module, uses_flags, expected):
    with use_flag_names(uses_flags), pytest.raises(EdgesegError, match=f"^{expected} must be"):
        call_in_subprocess(child_module.create_windows, 3)


@pytest.mark.slow
def test_progress_restarts_timeout(child_module):
    indices = []
    result = call_in_subprocess(
        child_module.report_progress,
        10,
        progress=lambda task, index, total: indices.append(index),
        timeout_seconds=2,
    )
    assert (result, indices) == ("finished", list(range(10)))
