"""The interface of a decoder."""

from abc import abstractmethod

from torch import nn

from edgeseg.errors import EdgesegError
from edgeseg.models.dimensions import STAGE_STRIDES
from edgeseg.models.encoders.base import EncoderConfig
from edgeseg.settings import Settings


class Decoder(nn.Module):
    """The base class of decoders.

    `forward` takes the encoder's feature maps. It returns the logits, (batch, h, w, classes), and a
    list with the input of each auxiliary head. Only a linear layer named `classifier` may depend on
    the class count.
    """

    def make_auxiliary_heads(self) -> list[nn.Module]:
        """Return new heads that map features to logits. Only training uses and stores them."""
        return []


class DecoderConfig(Settings):
    """A decoder's settings. To add a decoder, subclass this and add it to `DECODERS`."""

    kind: str  # The subclass's key in `DECODERS`, as the default of a `Literal`.

    @abstractmethod
    def build_decoder(self, encoder: EncoderConfig, class_count: int) -> Decoder:
        """Return a new decoder with random weights.

        Args:
            encoder: the configuration of an encoder that passes `check_encoder`.
            class_count: the number of classes.
        """

    def check_encoder(self, encoder: EncoderConfig) -> None:
        """Raise `EdgesegError` unless this decoder can read the feature maps of `encoder`."""
        if encoder.feature_strides != STAGE_STRIDES:
            raise EdgesegError(
                f"The {self.kind} decoder needs a four-stage encoder with the strides "
                f"{STAGE_STRIDES}, such as MiT, PVTv2 or ResNet; got {encoder.kind}.",
                "Use a ViT or DINOv2 with a SETR architecture, such as setr_pup_s.",
            )

    @property
    def size_divisor(self) -> int:
        """The number by which the decoder needs the input's width and height to be divisible."""
        return 1

    @property
    def family(self) -> str:
        """The architecture name without its size, such as segformer or setr_pup."""
        return self.kind
