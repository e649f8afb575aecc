"""The `edgeseg` command line. Each subcommand is a module that wraps a public function.

A subcommand imports that function only when it runs, so that `--help` loads no heavy library.
"""

import logging
import sys
from typing import Annotated, NoReturn

import typer

from edgeseg import __version__
from edgeseg.cli import bench, build, data_check, doctor, evaluate, export, info, ros, run, train
from edgeseg.cli.options import NonEmptyCommand
from edgeseg.cli.streams import wrap_standard_streams
from edgeseg.distributed import get_launch_rank
from edgeseg.errors import EdgesegError, describe_exception
from edgeseg.interrupts import exit_on_interrupt, raise_if_interrupted
from edgeseg.libraries import EXTRA_BY_MODULE
from edgeseg.parameters import use_flag_names

INSTALL_HINTS = {
    **{
        name: f"Install edgeseg with the [{extra}] extra."
        for name, extra in EXTRA_BY_MODULE.items()
    },
    **dict.fromkeys(
        ("rclpy", "sensor_msgs", "diagnostic_msgs"),
        "Source your ROS 2 setup.bash, and install edgeseg for the same Python.",
    ),
}

app = typer.Typer(
    help="Train a segmentation transformer, export it, and run it on a robot.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(export.export)
app.command()(run.run)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(ros.ros)
app.command()(build.build)
app.command()(bench.bench)
app.command()(info.info)
app.command()(doctor.doctor)
data_commands = typer.Typer(
    help="Inspect a labelled data set.", no_args_is_help=True, rich_markup_mode=None
)
data_commands.command()(data_check.check)
app.add_typer(data_commands, name="data")
for command in (*app.registered_commands, *data_commands.registered_commands):
    command.cls = NonEmptyCommand


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"edgeseg {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default sys.argv, and exit with its status."""
    with exit_on_interrupt(), wrap_standard_streams(), use_flag_names():
        logger = logging.getLogger("edgeseg")
        logger.setLevel(logging.WARNING if get_launch_rank() else logging.INFO)
        logger.handlers = [logging.StreamHandler()]
        try:
            app(arguments, prog_name="edgeseg")
        except EdgesegError as error:
            _exit_with_error(str(error))
        except OSError as error:
            _exit_with_error(
                f"{error.filename}: {error.strerror}." if error.filename else f"{error}."
            )
        except ImportError as error:
            raise_if_interrupted()
            module = str(error.name).partition(".")[0]
            if isinstance(error, ModuleNotFoundError) and module in INSTALL_HINTS:
                _exit_with_error(f"This command needs {module}. {INSTALL_HINTS[module]}")
            _exit_with_error(
                f"A library does not import ({describe_exception(error)}). Run `edgeseg doctor`."
            )


def _exit_with_error(message: str) -> NoReturn:
    print(f"Error: {message}", file=sys.stderr)
    sys.exit(1)
