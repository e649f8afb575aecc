"""Fitting a teacher's decoder and PCA projection on the features of its frozen encoder."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.distributed import DistributedContext
from edgeseg.models.decoders.setr import MLADecoder
from edgeseg.models.network import Network
from edgeseg.progress import ProgressCallback
from edgeseg.training.distillation.targets import FEATURE_CHANNELS
from edgeseg.training.loss import TrainingModel, compute_segmentation_loss
from edgeseg.training.optimizers import build_optimizers, step_optimizers
from edgeseg.training.precision import autocast
from edgeseg.training.recipe import Recipe

LABELS_PER_PATCH = 4  # along each side
CROP_PATCH_COUNT = 20  # patches along the side of a training crop
CROPS_PER_IMAGE = 12  # on average, over the whole fit
FITTING_RECIPE = Recipe(batch=8, learning_rate=4e-3, overlap_loss=1)
MIN_STEPS = 300  # On 46 frames, 100 steps scored 12 mIoU lower, and 600 scored no higher.


def expand_to_layer_list(network: Network, features: Tensor) -> list[Tensor]:
    """Return features as the encoder's list of layers, with empty tensors for the unread layers.

    Args:
        network: the teacher's network.
        features: the layers that its decoder reads, (batch, layers, rows, columns, channels).
    """
    assert isinstance(network.decoder, MLADecoder)
    layers = network.decoder.layers
    feature_by_layer = dict(zip(layers, features.to(network.device).float().unbind(1), strict=True))
    return [feature_by_layer.get(index, torch.empty(0)) for index in range(max(layers) + 1)]


def fit_decoder(
    network: Network,
    features: Sequence[Tensor],
    labels: Sequence[Tensor],
    class_weights: Tensor,
    dtype: torch.dtype,
    has_flips: bool,
    progress: ProgressCallback,
) -> None:
    """Train a network's decoder in place, and leave it in evaluation mode.

    Args:
        network: the teacher's network.
        features: each sample's encoder output, (layers, rows, columns, channels).
        labels: each sample's class indices, with `LABELS_PER_PATCH` for each row and column.
        class_weights: the weight of each class, on the network's device.
        dtype: the type to compute in.
        has_flips: whether half of the crops are mirrored.
        progress: called at each step.
    """
    model = TrainingModel(network, freeze_encoder=True).to(network.device).train()
    optimizers = build_optimizers(model, FITTING_RECIPE, dtype)
    step_count = max(MIN_STEPS, CROPS_PER_IMAGE * len(features) // FITTING_RECIPE.batch)
    rng = np.random.default_rng(0)
    for step in range(step_count):
        progress("Fitting the teacher", step + 1, step_count)
        indices = rng.integers(len(features), size=FITTING_RECIPE.batch)
        crops = [_sample_crop(features[index], labels[index], has_flips, rng) for index in indices]
        feature_maps, targets = map(torch.stack, zip(*crops, strict=True))
        with autocast(network.device, dtype):
            outputs = model.decode(expand_to_layer_list(network, feature_maps))
        targets = targets.to(network.device).long()
        compute_segmentation_loss(
            outputs, targets, class_weights, DistributedContext(), FITTING_RECIPE.overlap_loss
        ).backward()
        step_optimizers(
            optimizers, FITTING_RECIPE.compute_learning_rate_factor(step, step / step_count)
        )
        model.zero_grad()
    model.eval()


def fit_pca_projection(
    projection: nn.Linear,
    features: Sequence[Tensor],
    labels: Sequence[Tensor],
    class_weights: Tensor,
) -> None:
    """Set a linear layer to the class-weighted principal components of the last encoder layer.

    Args:
        projection: the layer to overwrite, with `FEATURE_CHANNELS` outputs.
        features: each sample's encoder output, (layers, rows, columns, channels).
        labels: each sample's class indices, with `LABELS_PER_PATCH` for each row and column.
        class_weights: the weight of each class, on the CPU.
    """
    width, center = projection.in_features, LABELS_PER_PATCH // 2
    moments = torch.zeros(width + 1, width + 1, dtype=torch.float64)
    for feature_maps, targets in zip(features, labels, strict=True):
        classes = targets[center::LABELS_PER_PATCH, center::LABELS_PER_PATCH].ravel().long()
        tokens = functional.pad(feature_maps[-1].flatten(0, 1).float(), (0, 1), value=1)
        moments += tokens.T @ (
            tokens * class_weights[classes, None].where(classes[:, None] >= 0, class_weights.min())
        )
    moments /= moments[-1, -1].item()
    mean = moments[-1, :-1]
    variances, axes = torch.linalg.eigh(moments[:-1, :-1] - mean.outer(mean))
    variances, axes = variances[-FEATURE_CHANNELS:].clamp(min=1e-12), axes[:, -FEATURE_CHANNELS:].T
    # The components are partly whitened. Otherwise sky, road and walls would dominate the loss.
    scales = variances**0.25
    axes = axes / (scales * scales.square().mean().sqrt())[:, None]
    projection.weight.zero_()[: len(axes)] = axes
    projection.bias.zero_()[: len(axes)] = -axes @ mean


def _sample_crop(
    feature_maps: Tensor, labels: Tensor, has_flips: bool, rng: np.random.Generator
) -> tuple[Tensor, Tensor]:
    for axis in (0, 1):
        patch_count = feature_maps.shape[axis + 1]
        length = min(CROP_PATCH_COUNT, patch_count)
        # The start is sampled beyond the edges and clamped, so that the edges are covered as often
        # as the center.
        start = int(
            np.clip(
                rng.integers(-length // 2, patch_count - length // 2 + 1), 0, patch_count - length
            )
        )
        feature_maps = feature_maps.narrow(axis + 1, start, length)
        labels = labels.narrow(axis, start * LABELS_PER_PATCH, length * LABELS_PER_PATCH)
    return (
        (feature_maps.flip(2), labels.flip(1))
        if has_flips and rng.integers(2)
        else (feature_maps, labels)
    )
