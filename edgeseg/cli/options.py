"""The options that several commands share, and their parsing."""

from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand

from edgeseg.errors import EdgesegError
from edgeseg.imaging.windows import Windows

TRAINED_MODEL_HELP = (
    "an edgeseg or MMSegmentation checkpoint, or a transformers directory or Hugging Face id"
)
BACKEND_NAMES_HELP = (
    "tensorrt, onnxruntime-tensorrt, onnxruntime-cuda or pytorch on a GPU; "
    "openvino or onnxruntime on a CPU"
)


def make_option(description: str, default: str, *flags: str, **settings: Any) -> Any:
    """Return a Typer option whose value defaults to None, with the effective default in its help.

    Args:
        description: the help text.
        default: describes what the command does when the option is omitted.
        *flags: the option's flags, if they do not follow from the parameter's name.
        **settings: other arguments of `typer.Option`.
    """
    help_text = f"{description}  [default: {default}]"
    return Option(*flags, help=help_text, show_default=False, **settings)


Json = Annotated[bool, Option("--json", help="Print the report as one JSON object on stdout.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace outputs that already exist.")]
Data = Annotated[
    str, Option(metavar="DIR", help="The labelled data set, as the labelling tool exports it.")
]
ModelFile = Annotated[
    str | None,
    make_option(
        "The .onnx model file or TensorRT engine to run.",
        "the newest model file in ./exports, or else the starter",
        metavar="FILE",
    ),
]
BackendName = Annotated[
    str, Option(help=f"The back end: {BACKEND_NAMES_HELP}; or auto for the first usable one.")
]
Weights = Annotated[
    str | None,
    Option(help=f"The weights to load if --model is an architecture: {TRAINED_MODEL_HELP}."),
]
Encoder = Annotated[
    str | None,
    Option(
        metavar="ID",
        help="Replace the architecture's encoder with a pretrained MiT, PVTv2, ResNet, ViT or "
        "DINOv2, given as a Hugging Face id or a directory.",
    ),
]
ModelSettings = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="Override a setting of the architecture, such as attention=cross. Repeatable.",
    ),
]
Topic = Annotated[
    str | None, Option(help="The image topic to read from a ROS bag that has several.")
]
InputRange = Annotated[
    str | None,
    make_option(
        "The pixel values of 16-bit and float images that map to 0 and 255. With auto, they are "
        "measured in each image.",
        "the model's stored range, if any, or else the full range of the data type",
        metavar="LOW:HIGH|auto",
    ),
]
UseWindows = Annotated[
    bool | None,
    make_option(
        "Run the model in sliding windows, or stretch the whole frame to its input size.",
        "as the model was trained",
        "--windows/--whole",
    ),
]
Stride = Annotated[
    int | None, Option(help="Use sliding windows with this distance between them, in pixels.")
]
ShortSide = Annotated[
    int | None,
    Option(help="Use sliding windows, after scaling each frame's shorter side to this length."),
]


class NonEmptyCommand(TyperCommand):
    """A command that rejects an empty string, as from an unset shell variable, in any parameter."""

    def invoke(self, ctx: Any) -> Any:  # The Context class differs between Typer versions.
        for parameter in self.params:
            value = ctx.params.get(parameter.name)
            if "" in (value if isinstance(value, list | tuple) else [value]):
                name = parameter.opts[0]
                _raise_empty_error(name if name.startswith("-") else f"The argument {name.upper()}")
        if "" in ctx.args:
            _raise_empty_error("An argument")
        return super().invoke(ctx)


def _raise_empty_error(description: str) -> None:
    raise EdgesegError(
        f"{description} is an empty string.", "Give it a value; a shell variable may be unset."
    )


def parse_settings(pairs: list[str] | None) -> dict[str, object]:
    """Parse the NAME=VALUE `pairs` of --set. The model's configuration converts each value."""
    settings: dict[str, object] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise EdgesegError(
                f"--set must be NAME=VALUE; got {pair!r}.",
                "Write, for example, --set attention=cross.",
            )
        settings[name.replace("-", "_")] = value.split(",") if "," in value else value
    return settings


def parse_windows(
    windows: bool | None, stride: int | None, short_side: int | None
) -> Windows | bool | None:
    """Return the `windows` argument of the Python API.

    Args:
        windows: True for --windows, False for --whole, or None.
        stride: the value of --stride, or None.
        short_side: the value of --short-side, or None.
    """
    if stride is None and short_side is None:
        return windows
    if windows is False:
        raise EdgesegError(
            "--stride and --short-side cannot be used with --whole.", "Omit --whole to use windows."
        )
    return Windows(stride, short_side)
