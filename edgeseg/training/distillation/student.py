"""The student's projection heads, and the distillation loss."""

from torch import Tensor, nn
from torch.nn import functional

from edgeseg.distributed import DistributedContext
from edgeseg.models.layers import initialize_linear_layers, sum_resized, to_channels_first
from edgeseg.models.network import Network
from edgeseg.training.distillation.targets import FEATURE_CHANNELS, compute_target_grid
from edgeseg.training.loss import TrainingModel

PROJECTED_LEVEL_COUNT = (
    3  # the number of encoder strides, from the coarsest, that predict the teacher's features
)
PREDICTION_WEIGHT = 0.5
FEATURE_WEIGHT = 4


class Student(TrainingModel):
    """A `TrainingModel` that also predicts the teacher's features. It takes the same arguments."""

    def __init__(self, network: Network, freeze_encoder: bool) -> None:
        super().__init__(network, freeze_encoder)
        encoder = network.config.encoder
        # Where several feature maps have one stride, as in a ViT, the deepest is used.
        index_by_stride = {stride: index for index, stride in enumerate(encoder.feature_strides)}
        self._level_indices = list(index_by_stride.values())[-PROJECTED_LEVEL_COUNT:]
        widths = [encoder.feature_widths[index] for index in self._level_indices]
        # These are the projection heads. resume.pt stores the attribute's name.
        self.guessers = nn.ModuleList(nn.Linear(width, FEATURE_CHANNELS) for width in widths)
        initialize_linear_layers(self.guessers)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the logits of each head, and then the predicted features, all as NCHW."""
        features = self.network.encoder(self.network.normalise(images))
        projections = [
            projection_head(features[index])
            for projection_head, index in zip(self.guessers, self._level_indices, strict=True)
        ]
        student_features = sum_resized(projections, compute_target_grid(images.shape[1:3]))
        return [*self.decode(features), to_channels_first(student_features)]


def compute_distillation_loss(
    student_logits: Tensor,
    student_features: Tensor,
    teacher_targets: Tensor,
    class_weights: Tensor,
    context: DistributedContext,
) -> Tensor:
    """Return the KL divergence from the teacher's classes plus the squared error of its features.

    Args:
        student_logits: (batch, classes, h, w).
        student_features: (batch, FEATURE_CHANNELS, rows, columns).
        teacher_targets: a batch of the results of `crop_teacher_targets`. Cells whose last channel
            is 0 are ignored.
        class_weights: the weight of each class. A cell's weight is their expectation under the
            teacher's probabilities.
        context: the processes that divide the batch between them.
    """
    teacher_logits, teacher_features, is_valid = teacher_targets.split(
        [len(class_weights), FEATURE_CHANNELS, 1], 1
    )
    probabilities = teacher_logits.softmax(1)
    cell_weights = (probabilities * class_weights[:, None, None]).sum(1) * is_valid[:, 0]
    student_logits = functional.interpolate(
        student_logits.float(), teacher_logits.shape[2:], mode="bilinear"
    )
    divergence = (
        probabilities * (teacher_logits.log_softmax(1) - student_logits.log_softmax(1))
    ).sum(1)
    distance = (student_features.float() - teacher_features).square().mean(1)
    total = (cell_weights * (PREDICTION_WEIGHT * divergence + FEATURE_WEIGHT * distance)).sum()
    return total * context.world_size / context.all_reduce_sum(cell_weights.sum()).clamp(min=1)
