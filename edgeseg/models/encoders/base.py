"""The interface of an encoder."""

import math
from abc import abstractmethod

from torch import nn

from edgeseg.settings import Settings

CHANNELS_PER_HEAD = 64


class EncoderConfig(Settings):
    """An encoder's settings, and the shapes of the feature maps that it returns.

    To add an encoder, subclass this beside its module and add the subclass to `ENCODERS`. The
    decoders and the training code read only the members that are declared here. Checkpoints store
    the subclass's fields, and users override them by name.
    """

    kind: str  # The subclass's key in `ENCODERS`, as the default of a `Literal`.

    @property
    @abstractmethod
    def feature_widths(self) -> tuple[int, ...]:
        """The channel count of each feature map."""

    @property
    @abstractmethod
    def feature_strides(self) -> tuple[int, ...]:
        """The stride of each feature map in input pixels, from the finest to the coarsest."""

    @abstractmethod
    def build_encoder(self) -> nn.Module:
        """Return a new encoder with random weights.

        It maps normalized RGB images, (batch, height, width, 3), to a list of channels-last feature
        maps. Only its first `nn.Conv2d` may read the images, because export folds the
        normalization into that layer.
        """

    @property
    def feature_heads(self) -> tuple[int, ...]:
        """The number of attention heads that a decoder uses on each feature map."""
        return tuple(
            1 if width % CHANNELS_PER_HEAD else width // CHANNELS_PER_HEAD
            for width in self.feature_widths
        )

    @property
    def size_divisor(self) -> int:
        """The number by which the input's width and height must be divisible."""
        return math.lcm(*self.feature_strides)

    @property
    def is_single_scale(self) -> bool:
        """Whether all feature maps have the same shape, as the layers of a ViT do."""
        return len(set(zip(self.feature_widths, self.feature_strides, strict=True))) == 1
