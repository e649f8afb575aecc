"""Validation of the arguments of public functions."""

from edgeseg.errors import EdgesegError
from edgeseg.parameters import format_parameter


def require_nonempty(**arguments: object) -> None:
    """Reject empty strings, which would select a default or the current directory.

    Args:
        **arguments: the values to check, by parameter name. Other types are ignored.
    """
    for name, value in arguments.items():
        if isinstance(value, str) and not value:
            raise EdgesegError(
                f"{format_parameter(name)} is an empty string.", "Give it a value, or omit it."
            )
