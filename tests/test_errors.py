"""The fields of errors, and the names of parameters in their messages."""

import pickle

import pytest

from edgeseg import EdgesegError, Windows
from edgeseg.errors import InputRangeError, NotFiniteError
from edgeseg.parameters import format_parameter, use_flag_names


@pytest.mark.parametrize(
    ("arguments", "flag", "expected_python", "expected_flag"),
    [
        (["short_side"], None, "short_side", "--short-side"),
        (["backend", "openvino"], None, "backend='openvino'", "--backend openvino"),
        (["overwrite", True], None, "overwrite=True", "--overwrite"),
        (["flip", False], None, "flip=False", "--no-flip"),
        (["precision", "fp16"], "--fp16", "precision='fp16'", "--fp16"),
    ],
)
def test_format_parameter_follows_interface(arguments, flag, expected_python, expected_flag):
    with use_flag_names():
        assert format_parameter(*arguments, flag=flag) == expected_flag
    assert format_parameter(*arguments, flag=flag) == expected_python


def test_error_names_parameter_in_python_and_flag_on_command_line(cli):
    assert cli("run", "in.mp4", "--short-side", 3).error.startswith("Error: --short-side must be")
    with pytest.raises(EdgesegError, match=r"^short_side must be"):
        Windows(short_side=3)


@pytest.mark.parametrize("error", [InputRangeError("Cause.", "Fix."), NotFiniteError()])
def test_with_cause_and_pickle_keep_class_and_fix(error):
    actual = pickle.loads(pickle.dumps(error.with_cause("New cause.")))
    assert (type(actual), str(actual)) == (type(error), f"New cause. {error.fix}")
