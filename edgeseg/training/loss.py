"""The supervised loss, and the auxiliary heads that only training uses."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from edgeseg.data.labels.masks import IGNORE
from edgeseg.distributed import DistributedContext
from edgeseg.models.layers import initialize_linear_layers, to_channels_first
from edgeseg.models.network import Network

AUXILIARY_WEIGHT = 0.4


class TrainingModel(nn.Module):
    """A network with its auxiliary heads.

    Args:
        network: the network, which is trained in place.
        freeze_encoder: whether the encoder's weights and BatchNorm statistics stay fixed.
    """

    def __init__(self, network: Network, freeze_encoder: bool) -> None:
        super().__init__()
        self.network, self.freeze_encoder = network, freeze_encoder
        self.auxiliary = nn.ModuleList(network.decoder.make_auxiliary_heads())
        initialize_linear_layers(self.auxiliary)
        network.encoder.requires_grad_(not freeze_encoder)

    def train(self, mode: bool = True) -> "TrainingModel":
        super().train(mode)
        self.network.encoder.train(mode and not self.freeze_encoder)
        return self

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map uint8 BGR images, (batch, height, width, 3), to the result of `decode`."""
        return self.decode(self.network.encoder(self.network.normalise(images)))

    def decode(self, features: list[Tensor]) -> list[Tensor]:
        """Return the logits, (batch, classes, h, w), of the network and then of each other head."""
        logits, inputs = self.network.decoder(features)
        auxiliary_logits = (
            head(feature_map) for head, feature_map in zip(self.auxiliary, inputs, strict=True)
        )
        return [to_channels_first(output) for output in (logits, *auxiliary_logits)]


def compute_class_weights(pixel_counts: NDArray[np.int64]) -> Tensor:
    """Return loss weights for `pixel_counts`, (classes,). The largest ratio is about 8."""
    return torch.tensor(1 / np.log(1.1 + pixel_counts / pixel_counts.sum()), dtype=torch.float32)


def compute_segmentation_loss(
    outputs: list[Tensor],
    labels: Tensor,
    class_weights: Tensor,
    context: DistributedContext,
    iou_loss_weight: float = 0,
) -> Tensor:
    """Return the weighted cross-entropy, plus an optional soft IoU loss.

    The loss is zero for a batch with no labelled pixel. Its mean over the processes equals the loss
    of a single process on all of their crops.

    Args:
        outputs: the logits, (batch, classes, h, w), of the network and then of each auxiliary head.
        labels: int64 class indices or `IGNORE`, (batch, height, width).
        class_weights: the cross-entropy weight of each class.
        context: the processes that divide the batch between them.
        iou_loss_weight: the weight of one minus the mean soft IoU.
    """
    # The loss is computed at half the label resolution, which takes a quarter of the work.
    is_even = not (labels.shape[1] % 2 or labels.shape[2] % 2)
    labels = functional.pixel_unshuffle(labels[:, None], 2 if is_even else 1)
    is_labelled, labels = labels != IGNORE, labels.clamp(min=0)
    pixel_weights = class_weights[labels] * is_labelled
    main, *auxiliary = (
        functional.interpolate(
            logits.float().contiguous(), labels.shape[2:], mode="bilinear"
        ).log_softmax(1)
        for logits in outputs
    )
    main_loss, *auxiliary_losses = (
        -(log_probabilities.gather(1, labels) * pixel_weights).sum()
        for log_probabilities in (main, *auxiliary)
    )
    loss = (main_loss + AUXILIARY_WEIGHT * sum(auxiliary_losses)) * context.world_size
    loss = loss / context.all_reduce_sum(pixel_weights.sum()).clamp(min=1)
    return (
        loss + iou_loss_weight * _compute_soft_iou_loss(main, labels, is_labelled, context)
        if iou_loss_weight
        else loss
    )


def _compute_soft_iou_loss(
    log_probabilities: Tensor, labels: Tensor, is_labelled: Tensor, context: DistributedContext
) -> Tensor:
    probabilities = log_probabilities.clamp(
        min=-30
    ).exp()  # Denormal numbers are very slow on a CPU.
    predicted = (probabilities * is_labelled.sum(1, keepdim=True)).sum((0, 2, 3))
    intersection, labelled = (
        torch.zeros_like(predicted).index_add(0, labels.ravel(), values.ravel())
        for values in (probabilities.gather(1, labels) * is_labelled, is_labelled.float())
    )
    local_sums = torch.stack([intersection, predicted, labelled])
    # The sums cover all processes. The local gradient is scaled up, since DDP averages gradients.
    intersection, predicted, labelled = (
        context.all_reduce_sum(local_sums.detach())
        + (local_sums - local_sums.detach()) * context.world_size
    )
    iou_losses = 1 - intersection / (predicted + labelled - intersection).clamp(min=1)
    return (iou_losses * (labelled > 0)).sum() / (labelled > 0).sum().clamp(min=1)
