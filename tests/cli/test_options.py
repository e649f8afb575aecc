"""The parameters and help texts of all commands."""

import re

import pytest
import typer

import edgeseg
from edgeseg.cli import app
from edgeseg.cli.options import BACKEND_NAMES_HELP
from edgeseg.runtime.backends.registry import BACKENDS

ROOT_COMMAND = typer.main.get_command(app)


def list_commands(group, prefix=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from list_commands(command, (*prefix, name))
        else:
            yield pytest.param((*prefix, name), command, id=name)


def build_arguments(parameter, value):
    return [parameter.opts[0], value] if parameter.param_type_name == "option" else [value]


@pytest.mark.parametrize(("command_path", "command"), list(list_commands(ROOT_COMMAND)))
def test_empty_string_is_rejected_for_every_parameter(cli, command_path, command):
    for parameter in command.params:
        if getattr(parameter, "is_flag", False):
            continue
        arguments = build_arguments(parameter, "")
        for other in command.params:
            if other.required and other is not parameter:
                arguments += build_arguments(other, "x")
        result = cli(*command_path, *arguments)
        assert result.code in (1, 2)  # Typer itself refuses an empty number, with status 2.
        assert parameter.opts[0] in result.err.splitlines()[-1].lower()
        assert result.code == 2 or "is an empty string" in result.error


def test_train_help_gives_recipe_defaults():
    recipe, checked_names = edgeseg.Recipe(), []
    for option in ROOT_COMMAND.commands["train"].params:
        match = re.search(r"\[default: ([\w.]+)\]", option.help)
        if match and (value := getattr(recipe, option.name, None)) is not None:
            assert match[1] == format_default(value), option.name
            checked_names.append(option.name)
    assert {"batch", "optimiser", "qat", "weight_decay"} <= set(checked_names)


def format_default(value):
    if isinstance(value, bool):
        return "on" if value else "off"
    return value if isinstance(value, str) else f"{value:g}"


def test_help_lists_every_backend():
    assert BACKENDS.keys() <= set(re.findall(r"[\w-]+", BACKEND_NAMES_HELP))
