"""Loading a recipe, and applying the defaults that depend on the model and the paper."""

import sys
from math import inf
from pathlib import Path
from typing import Any

from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike, require_file
from edgeseg.models.config import ModelConfig
from edgeseg.models.presets import infer_architecture_name
from edgeseg.training.recipe import Recipe, WeightSource

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Values = dict[str, Any]

# These rates were measured only on B0 models, so wider models keep the lower defaults.
B0_RATES: dict[WeightSource, Values] = {
    "random": {"learning_rate": 6e-3},
    "own": {"learning_rate": 1e-3, "decoder_factor": 3},
}
# The learning rate for random weights would destroy pretrained ones.
FINE_TUNING: Values = {"optimiser": "adamw", "learning_rate": 5e-5, "decoder_factor": 20}
SETR_FINE_TUNING: Values = FINE_TUNING | {"learning_rate": 1e-5, "decoder_factor": 300}
QUANTIZATION_AWARE: Values = FINE_TUNING | {
    "steps": 300,
    "learning_rate": 2e-5,
    "decoder_factor": 5,
}

_PAPER_DEFAULTS: Values = {
    "augmentation": "paper",
    "balance_classes": False,
    "decoder_factor": 10,
    "clip_norm": 0,
}
_MIT: Values = {"optimiser": "adamw", "learning_rate": 6e-5, "weight_decay": 0.01, "warm_up": 1500}
_SETR: Values = {"optimiser": "sgd", "weight_decay": 0, "warm_up": 0, "decay_power": 0.9}
_ADE20K: Values = {"steps": 160_000, "batch": 16, "crop": 512, "short_side": 512}
_CITYSCAPES: Values = {"batch": 8, "short_side": 1024}
_SETR_ADE20K = _SETR | _ADE20K | {"stride": 341}
_SETR_CITYSCAPES = _SETR | _CITYSCAPES | {"steps": 80_000, "crop": 768, "stride": 512}
_MIT_CITYSCAPES = _MIT | _CITYSCAPES | {"steps": 160_000, "crop": 1024, "stride": 768}

# By dataset, and then by model family.
PAPER_RECIPES: dict[str, dict[str, Values]] = {
    "ade20k": {
        "sasformer": _MIT | _ADE20K,
        "segformer": _MIT | _ADE20K,
        "setr_naive": _SETR_ADE20K | {"learning_rate": 0.01},
        "setr_pup": _SETR_ADE20K | {"learning_rate": 0.001},
        "setr_mla": _SETR_ADE20K | {"learning_rate": 0.001},
    },
    "cityscapes": {
        "sasformer": _MIT_CITYSCAPES,
        "segformer": _MIT_CITYSCAPES,
        "setr_naive": _SETR_CITYSCAPES | {"learning_rate": 0.01},
        "setr_pup": _SETR_CITYSCAPES | {"learning_rate": 0.01},
        "setr_mla": _SETR_CITYSCAPES | {"learning_rate": 0.002},
    },
}


def _read_recipe_file(file: PathLike) -> Values:
    path = Path(file)
    if not path.suffix and not path.is_file():
        raise EdgesegError(
            f"{str(file)!r} is not a recipe.",
            f"Give {' or '.join(PAPER_RECIPES)}, or a .toml file.",
        )
    try:
        return tomllib.loads(require_file(path, "recipe").read_text("utf-8-sig"))
    except ValueError as error:
        raise EdgesegError(f"The recipe {path} is not TOML in UTF-8: {error}.") from error


def load_recipe(name_or_file: PathLike | None = None, **changes: Any) -> Recipe:
    """Return a paper's recipe, or the recipe in a TOML file.

    Args:
        name_or_file: "ade20k", "cityscapes", the path of a TOML file, or None for the defaults.
        changes: fields of `Recipe` that override the loaded values.
    """
    if name_or_file is None or name_or_file in PAPER_RECIPES:
        values: Values = {"base": name_or_file} if name_or_file else {}
    else:
        values = _read_recipe_file(name_or_file)
        Recipe(**values)  # Validates the file's values, including those that `changes` override.
    return Recipe(**_merge_values(values, changes))


def apply_model_defaults(
    recipe: Recipe, config: ModelConfig, weight_source: WeightSource
) -> Recipe:
    """Return the recipe with defaults for its omitted fields.

    Args:
        recipe: the user's recipe.
        config: the model's configuration.
        weight_source: where the initial weights come from.
    """
    defaults: Values = {}
    if recipe.qat:
        defaults = QUANTIZATION_AWARE
    elif recipe.base:
        if (family := config.decoder.family) not in PAPER_RECIPES[recipe.base]:
            raise EdgesegError(f"The recipe {recipe.base!r} has no values for a {family} decoder.")
        defaults = _PAPER_DEFAULTS | PAPER_RECIPES[recipe.base][family]
        if defaults["warm_up"] and (recipe.minutes or (recipe.steps or inf) < defaults["steps"]):
            del defaults["warm_up"]  # A short run could end during the paper's warm-up.
    elif (
        weight_source in B0_RATES
        and recipe.optimiser == "muon"
        and infer_architecture_name(config).endswith("_b0")
    ):
        defaults = B0_RATES[weight_source]
    elif weight_source != "random":
        defaults = SETR_FINE_TUNING if config.decoder.family.startswith("setr") else FINE_TUNING
    return Recipe(**_merge_values(defaults, recipe.model_dump(exclude_unset=True)))


def _merge_values(base_values: Values, overrides: Values) -> Values:
    if overrides.get("steps") or overrides.get("minutes"):  # Either one replaces both.
        base_values = {
            name: value for name, value in base_values.items() if name not in ("steps", "minutes")
        }
    return (
        base_values
        | overrides
        | {"model": base_values.get("model", {}) | overrides.get("model", {})}
    )
