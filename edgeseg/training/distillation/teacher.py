"""The teacher: a SETR decoder that is fitted on a frozen, pretrained ViT."""

import math
from collections.abc import Sequence
from dataclasses import replace

import cv2
import torch
from torch import Tensor, nn

from edgeseg import __version__
from edgeseg.data.dataset import Dataset, Sample
from edgeseg.digest import compute_digest
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.preprocess import Image, preprocess_frame
from edgeseg.imaging.size import Size
from edgeseg.models.builder import ModelBuilder
from edgeseg.models.decoders.setr import MLADecoder
from edgeseg.models.importing.transformers import TransformersModel
from edgeseg.models.layers import to_channels_first
from edgeseg.models.network import select_device
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback
from edgeseg.training.distillation.targets import FEATURE_CHANNELS, TeacherTargets
from edgeseg.training.distillation.teacher_fitting import (
    LABELS_PER_PATCH,
    expand_to_layer_list,
    fit_decoder,
    fit_pca_projection,
)
from edgeseg.training.precision import autocast, select_dtype

# Increment this when a change to the fit, the loss or the optimizers changes a teacher's targets.
CACHE_VERSION = 1
ARCHITECTURE = "setr_mla_s"
DECODER_SETTINGS = {"head_width": 64, "stream_width": 32, "scale": 1}
# In pixels of the student's input. This is finer than a ViT's own patch, to resolve small objects.
PIXELS_PER_PATCH = 32 / 3
MAX_PATCHES = 2048
MAX_CLASSES = 256  # Each class adds a channel to all the targets in memory.


class Teacher:
    """Computes distillation targets from a frozen encoder, after `fit`.

    Args:
        encoder: the directory or Hugging Face id of a ViT or DINOv2.
        dataset: supplies the classes, colors and licence terms.
        scaled_size: the (width, height) that a whole frame is scaled to for the student.
        has_flips: whether `fit` mirrors half of its crops.

    Attributes:
        fitted_modules: the modules that `fit` changes.
        feature_byte_count: the size of one result of `encode_image`.
        target_shape: the shape of one result of `compute_targets`.
        digest: identifies the teacher before it is fitted, for the cache.
    """

    def __init__(
        self, encoder: PathLike, dataset: Dataset, scaled_size: tuple[float, float], has_flips: bool
    ) -> None:
        config = TransformersModel(str(encoder)).encoder
        if not config.is_single_scale:
            raise EdgesegError(
                f"{format_parameter('teacher', str(encoder))} is not a ViT or DINOv2 encoder, "
                "such as facebook/dinov2-small.",
                f"To initialize the student from it, give it as {format_parameter('encoder')}.",
            )
        if len(dataset.classes) > MAX_CLASSES:
            raise EdgesegError(
                f"A teacher takes up to {MAX_CLASSES} classes, but {dataset.root} has "
                f"{len(dataset.classes)}.",
                f"Omit {format_parameter('teacher')}.",
            )
        width, stride = config.feature_widths[-1], config.feature_strides[-1]
        pixels_per_patch = max(PIXELS_PER_PATCH, math.sqrt(math.prod(scaled_size) / MAX_PATCHES))
        builder = ModelBuilder(ARCHITECTURE, encoder, DECODER_SETTINGS)
        size = builder.config.get_nearest_size(
            Size(*(stride * round(length / pixels_per_patch) for length in scaled_size))
        )
        self.grid = Size(*(length // stride for length in size))
        metadata = builder.build_metadata(dataset.classes, size)
        terms = f"{metadata.terms} {dataset.terms}".strip()
        self.network = builder.build_network(
            replace(metadata, colours=dataset.colors or metadata.colours, terms=terms)
        )
        self.pca_projection = nn.Linear(width, FEATURE_CHANNELS).requires_grad_(False)
        # The cache stores these keys.
        self.fitted_modules = nn.ModuleDict(
            {"decoder": self.network.decoder, "summary": self.pca_projection}
        )
        self._device = select_device()
        # FP16 would need loss scaling, which is not worthwhile for so short a fit.
        is_fp16 = (dtype := select_dtype(self._device)) == torch.float16
        self._dtype = torch.float32 if is_fp16 else dtype
        assert isinstance(self.network.decoder, MLADecoder)
        self._has_flips, self._layer_indices = has_flips, self.network.decoder.layers
        self.feature_byte_count = 2 * len(self._layer_indices) * math.prod(self.grid) * width
        self.target_shape = (len(dataset.classes) + FEATURE_CHANNELS, *self.grid[::-1])
        weights = (weight.detach().numpy() for weight in self.network.encoder.parameters())

        self.digest = compute_digest(
            [self.network.metadata, compute_digest(weights), has_flips, __version__, CACHE_VERSION]
        )
        self.network.to(self._device)
        self.pca_projection.to(self._device)

    @torch.no_grad()
    def encode_image(self, image: Image) -> Tensor:
        """Return the encoder layers that the decoder reads.

        Args:
            image: uint8 BGR, (height, width, 3).

        Returns:
            bfloat16, (layers, rows, columns, channels), on the CPU.
        """
        network = self.network
        pixels = torch.from_numpy(preprocess_frame(image, network.metadata.size)).to(self._device)
        with autocast(self._device, self._dtype):
            layers = network.encoder(network.normalise(pixels[None]))
        return torch.cat([layers[index] for index in self._layer_indices]).bfloat16().cpu()

    @torch.no_grad()
    def compute_targets(self, features: Tensor) -> TeacherTargets:
        """Return the targets of a frame, given its `features` from `encode_image`."""
        layers = expand_to_layer_list(self.network, features[None])
        logits, _ = self.network.decoder(layers)
        targets = torch.cat([logits, self.pca_projection(layers[-1])], -1)
        return to_channels_first(targets)[0].half().cpu().contiguous().numpy()

    def fit(
        self,
        features: Sequence[Tensor],
        samples: Sequence[Sample],
        class_weights: Tensor,
        progress: ProgressCallback,
    ) -> None:
        """Train the decoder, and fit the PCA projection of the features.

        Args:
            features: the result of `encode_image` for each sample.
            samples: the labelled samples.
            class_weights: the loss weight of each class.
            progress: called at each step.
        """
        size = [side * LABELS_PER_PATCH for side in self.grid]
        labels = [
            torch.from_numpy(
                cv2.resize(sample.load()[1], size, interpolation=cv2.INTER_NEAREST_EXACT)
            )
            for sample in samples
        ]
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            fit_decoder(
                self.network,
                features,
                labels,
                class_weights.to(self._device),
                self._dtype,
                self._has_flips,
                progress,
            )
        fit_pca_projection(self.pca_projection, features, labels, class_weights)
