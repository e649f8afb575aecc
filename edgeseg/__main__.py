"""The entry point of `edgeseg` and `python -m edgeseg`."""

import signal
import sys

from edgeseg.errors import describe_exception


def main() -> None:
    """Import the command line and run it. A failed import exits with a one-line error."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # Exit without a traceback during imports.
    try:
        from edgeseg import cli
    except Exception as error:
        sys.exit(
            f"Error: A library does not import ({describe_exception(error)}). Install edgeseg "
            "again, in a new virtual environment."
        )
    cli.main()


if __name__ == "__main__":
    main()
