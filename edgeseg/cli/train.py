"""The `edgeseg train` command."""

from dataclasses import asdict
from typing import Annotated

from typer import Option

from edgeseg.cli import options
from edgeseg.cli.console import print_report, show_progress
from edgeseg.cli.options import make_option

MODEL_DEPENDENT_DEFAULT = "depends on the model and its initial weights"


def train(
    model: Annotated[
        str,
        Option(
            help="The architecture to train, or the model to fine-tune: "
            f"{options.TRAINED_MODEL_HELP}."
        ),
    ],
    data: options.Data,
    out: Annotated[
        str, Option(metavar="DIR", help="A new directory for the checkpoints and logs.")
    ],
    weights: options.Weights = None,
    encoder: options.Encoder = None,
    teacher: Annotated[
        str | None,
        Option(
            metavar="ID",
            help="Distil from this pretrained ViT or DINOv2, such as facebook/dinov2-small.",
        ),
    ] = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(
            metavar="PATH",
            help="A video, ROS bag or image directory for the teacher to label. Repeatable.",
        ),
    ] = None,
    topic: options.Topic = None,
    input_range: options.InputRange = None,
    settings: options.ModelSettings = None,
    recipe: Annotated[
        str | None,
        Option(help="A .toml recipe file, or ade20k or cityscapes for the paper's recipe."),
    ] = None,
    resume: Annotated[
        bool,
        Option("--resume", help="Continue the unfinished run in --out, with the same options."),
    ] = False,
    steps: Annotated[int | None, make_option("The number of optimizer steps.", "4000")] = None,
    minutes: Annotated[
        float | None, Option(help="The training time in minutes, instead of --steps.")
    ] = None,
    batch: Annotated[
        int | None, make_option("The number of crops in a step, over all processes.", "8")
    ] = None,
    seed: Annotated[
        int | None,
        make_option("The random seed. With --steps, a run on a CPU is reproducible.", "0"),
    ] = None,
    validate_every: Annotated[
        int | None,
        make_option(
            "The number of steps between validations, which also save a checkpoint.",
            "a tenth of the run; at least 500 steps or 5 minutes",
        ),
    ] = None,
    size: Annotated[
        str | None,
        make_option(
            "The model's input size.",
            "the most common image shape, at most 512 pixels long",
            metavar="WxH",
        ),
    ] = None,
    crop: Annotated[
        int | None, make_option("The side of a training crop, in pixels.", "256")
    ] = None,
    short_side: options.ShortSide = None,
    stride: options.Stride = None,
    augmentation: Annotated[
        str | None, make_option("The augmentation preset: camera or paper.", "camera")
    ] = None,
    flip: Annotated[
        bool | None,
        make_option(
            "Flip half of the crops horizontally.",
            "on, unless a class name contains left, right or oncoming",
        ),
    ] = None,
    balance_classes: Annotated[
        bool | None,
        make_option("Weight the loss and the crop positions towards rare classes.", "on"),
    ] = None,
    insets: Annotated[
        float | None,
        make_option("The fraction of crops that get a region pasted in from another image.", "0"),
    ] = None,
    overlap_loss: Annotated[
        float | None,
        make_option("The weight of a soft IoU loss that is added to cross-entropy.", "0"),
    ] = None,
    synthetic: Annotated[
        float | None,
        make_option(
            "The fraction of crops from synthetic street scenes. It needs CamVid's classes.", "0"
        ),
    ] = None,
    optimiser: Annotated[
        str | None, make_option("The optimizer: muon, adamw or sgd.", "muon")
    ] = None,
    learning_rate: Annotated[
        float | None, make_option("The peak learning rate of the encoder.", MODEL_DEPENDENT_DEFAULT)
    ] = None,
    decoder_factor: Annotated[
        float | None,
        make_option(
            "The decoder's learning rate as a multiple of the encoder's.", MODEL_DEPENDENT_DEFAULT
        ),
    ] = None,
    freeze_encoder: Annotated[bool | None, make_option("Train only the decoder.", "off")] = None,
    weight_decay: Annotated[
        float | None,
        make_option("The weight decay. Norms, biases and position embeddings have none.", "0.1"),
    ] = None,
    warm_up: Annotated[
        int | None,
        make_option("The number of steps to reach the peak learning rate.", "3% of the run"),
    ] = None,
    decay_power: Annotated[
        float | None,
        make_option("The exponent of the polynomial learning rate decay; 1 is linear.", "1"),
    ] = None,
    clip_norm: Annotated[
        float | None, make_option("The maximum gradient norm; 0 disables clipping.", "1")
    ] = None,
    qat: Annotated[
        bool | None,
        make_option("Fine-tune trained weights with quantization-aware training.", "off"),
    ] = None,
    precision: Annotated[
        str | None, make_option("The training precision: auto, bf16, fp16 or fp32.", "auto")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Train a model on a labelled data set.

    The options from --steps to --precision override the recipe. The defaults shown are for a run
    without --recipe or --qat.
    """
    arguments = {name: value for name, value in locals().items() if value is not None}
    from edgeseg.training.recipe import Recipe
    from edgeseg.training.recipe_loading import load_recipe

    overrides = {name: arguments[name] for name in Recipe.model_fields.keys() & arguments.keys()}
    loaded_recipe = load_recipe(recipe, **overrides | {"model": options.parse_settings(settings)})
    from edgeseg.training import trainer  # After validation, since PyTorch is slow to import.

    with show_progress() as progress:
        result = trainer.train(
            model,
            data,
            out,
            loaded_recipe,
            progress,
            weights=weights,
            encoder=encoder,
            teacher=teacher,
            unlabelled=unlabelled or (),
            topic=topic,
            input_range=input_range,
            resume=resume,
        )
    lines = [
        f"Trained {result.steps} steps in {result.seconds / 60:.1f} minutes.",
        f"Best validation mIoU {result.miou:.1f}: {result.checkpoint}",
        result.terms,
    ]
    print_report(asdict(result), lines, as_json)
