"""The settings of a training run."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import Windows
from edgeseg.parameters import format_parameter
from edgeseg.settings import Settings, UnitFraction

DEFAULT_STEPS = 4000
WARM_UP_FRACTION = 0.03
MAX_VALIDATION_COUNT = 10
MIN_STEPS_BETWEEN_VALIDATIONS = 500
MIN_MINUTES_BETWEEN_VALIDATIONS = 5

WeightSource = Literal["random", "imported", "own"]  # of a run's initial weights
SizeOrText = Annotated[
    Size, BeforeValidator(lambda size: Size.parse(size) if isinstance(size, str) else size)
]


class Recipe(Settings):
    """The settings of a training run. The defaults suit a few hundred labelled frames.

    Attributes:
        base: the paper's recipe that supplies the omitted fields.
        steps: the length of the run in optimizer steps. The default is 4,000.
        minutes: the length of the run in minutes, in place of `steps`.
        batch: the number of crops in a step, over all processes.
        seed: the seed of the new weights, the crops and dropout.
        validate_every: the number of steps between validations, each of which writes a checkpoint.
        size: the model's input size, as a `Size` or "WxH". The default is the most common image
            size, scaled down to a long side of at most 512.
        crop: the side of a training crop, which is rounded to a valid input size.
        short_side: makes the model use sliding windows, on frames that are scaled to this short
            side.
        stride: makes the model use sliding windows with this stride.
        augmentation: the set of augmentations.
        flip: whether half of the crops are mirrored. The default is false if a class name refers to
            one side.
        balance_classes: whether the loss and the sampling of crops favor rare classes.
        insets: the fraction of crops into which a region of another frame is pasted.
        synthetic: the fraction of crops from synthetic scenes, which have CamVid's classes.
        overlap_loss: the weight of the soft IoU loss.
        optimiser: the optimizer. "muon" uses Muon for hidden matrices and AdamW for the rest.
        learning_rate: the encoder's peak rate. The default depends on the model and its weights.
        decoder_factor: the ratio of the decoder's learning rate to the encoder's.
        freeze_encoder: whether only the decoder is trained.
        weight_decay: the weight decay of matrices and convolution kernels.
        warm_up: the number of steps to reach the peak rate. The default is 3% of the run.
        decay_power: the exponent of the learning rate's polynomial decay to zero.
        clip_norm: the maximum gradient norm, or 0 for no clipping.
        qat: whether trained weights are fine-tuned with simulated INT8 quantization.
        precision: the type to compute in. "auto" selects the fastest for the device.
        model: overrides of the encoder's and the decoder's settings, by name.
    """

    base: Literal["ade20k", "cityscapes"] | None = None
    steps: PositiveInt | None = None
    minutes: PositiveFloat | None = None
    batch: int = Field(default=8, ge=2)  # BatchNorm needs two samples.
    seed: int = Field(default=0, ge=0, lt=2**63)
    validate_every: PositiveInt | None = None

    size: SizeOrText | None = None
    crop: PositiveInt = 256
    short_side: PositiveInt | None = None
    stride: PositiveInt | None = None
    augmentation: Literal["camera", "paper"] = "camera"
    flip: bool = True
    balance_classes: bool = True
    insets: float = Field(default=0, ge=0, le=1)
    synthetic: UnitFraction = 0.0
    overlap_loss: float = Field(default=0, ge=0)

    optimiser: Literal["muon", "adamw", "sgd"] = "muon"
    learning_rate: PositiveFloat = 2e-3
    decoder_factor: PositiveFloat = 1
    freeze_encoder: bool = False
    weight_decay: float = Field(default=0.1, ge=0)
    warm_up: int | None = Field(default=None, ge=0)
    decay_power: PositiveFloat = 1
    clip_norm: float = Field(default=1, ge=0)
    qat: bool = False
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    model: dict[str, Any] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _require_one_length(self) -> "Recipe":
        if self.steps is not None and self.minutes is not None:
            raise EdgesegError(
                f"Give {format_parameter('steps', self.steps)} or "
                f"{format_parameter('minutes', self.minutes)}, not both."
            )
        return self

    @property
    def windows(self) -> Windows | None:
        """The sliding windows that `stride` and `short_side` select, or None."""
        return Windows(self.stride, self.short_side) if self.stride or self.short_side else None

    def compute_progress_fraction(self, step_count: int, seconds: float) -> float:
        """Return the completed fraction of the run, from 0 to 1.

        Args:
            step_count: the number of completed steps.
            seconds: the time that those steps took.
        """
        if self.minutes is not None:
            return min(1.0, seconds / (60 * self.minutes))
        return min(1.0, step_count / (self.steps or DEFAULT_STEPS))

    def compute_learning_rate_factor(self, step_count: int, progress_fraction: float) -> float:
        """Return the fraction of the peak learning rate for the next step.

        Args:
            step_count: the number of completed steps.
            progress_fraction: the completed fraction of the run.
        """
        if self.warm_up is None:
            warm_up_factor = (progress_fraction + 1e-3) / WARM_UP_FRACTION
        else:
            warm_up_factor = (step_count + 1) / max(1, self.warm_up)
        return min(1, warm_up_factor) * (1 - progress_fraction) ** self.decay_power

    def count_due_validations(self, step_count: int, progress_fraction: float) -> int:
        """Return the number of validations that are due so far.

        The schedule uses steps where it can, so that a resumed run selects the same best weights.

        Args:
            step_count: the number of completed steps.
            progress_fraction: the completed fraction of the run.
        """
        if self.minutes is not None and self.validate_every is None:
            return int(
                progress_fraction
                * min(MAX_VALIDATION_COUNT, self.minutes // MIN_MINUTES_BETWEEN_VALIDATIONS)
            )
        default_interval = max(
            MIN_STEPS_BETWEEN_VALIDATIONS, (self.steps or DEFAULT_STEPS) // MAX_VALIDATION_COUNT
        )
        return step_count // (self.validate_every or default_interval)
