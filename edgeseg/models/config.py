"""The configuration of a model: its encoder, its decoder and its valid input sizes."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

from pydantic import BeforeValidator, SerializeAsAny, model_validator

from edgeseg.errors import EdgesegError
from edgeseg.imaging.size import Size
from edgeseg.models.decoders import DECODERS
from edgeseg.models.decoders.base import DecoderConfig
from edgeseg.models.encoders import ENCODERS
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.parameters import format_parameter
from edgeseg.settings import Settings

MAX_SIDE = 2048


def _parse_by_kind(registry: Mapping[str, type[Settings]], values: object) -> object:
    """Convert a stored dictionary to the configuration class that its `kind` selects."""
    if not isinstance(values, dict):
        return values
    if (kind := str(values.get("kind"))) not in registry:
        raise EdgesegError(f"kind must be one of {', '.join(registry)}; got {kind!r}.")
    return registry[kind](**values)


class ModelConfig(Settings):
    """An encoder's configuration, and that of a decoder that is compatible with it."""

    encoder: Annotated[
        SerializeAsAny[EncoderConfig], BeforeValidator(partial(_parse_by_kind, ENCODERS))
    ]
    decoder: Annotated[
        SerializeAsAny[DecoderConfig], BeforeValidator(partial(_parse_by_kind, DECODERS))
    ]

    @model_validator(mode="after")
    def _check_compatibility(self) -> "ModelConfig":
        self.decoder.check_encoder(self.encoder)
        return self

    def apply_overrides(self, settings: Mapping[str, Any]) -> "ModelConfig":
        """Return a copy with `settings`, each of which names an encoder or a decoder field."""
        parts = self.model_dump()
        part_by_setting = {name: part for part in parts.values() for name in part if name != "kind"}
        for name, value in settings.items():
            if name not in part_by_setting:
                raise EdgesegError(
                    f"{name!r} is not a setting of this model.",
                    f"Choose from: {', '.join(part_by_setting)}.",
                )
            part_by_setting[name][name] = value
        return ModelConfig(**parts)

    @property
    def size_divisor(self) -> int:
        """The number by which the input's width and height must be divisible."""
        return min(MAX_SIDE, math.lcm(self.encoder.size_divisor, self.decoder.size_divisor))

    def get_nearest_size(self, size: Size) -> Size:
        """Return the valid input size that is nearest to `size`."""
        divisor = self.size_divisor
        multiples = (max(1, (side + divisor // 2) // divisor) for side in size)
        return Size(*(divisor * min(MAX_SIDE // divisor, multiple) for multiple in multiples))

    def check_size(self, size: Size) -> None:
        """Raise `EdgesegError` unless `size` is a valid input size."""
        if size != (nearest := self.get_nearest_size(size)):
            raise EdgesegError(
                f"The model cannot take {format_parameter('size', str(size))}: each side must be "
                f"a multiple of {self.size_divisor}, up to {MAX_SIDE}.",
                f"The nearest size is {nearest}.",
            )
