"""The teacher's targets for a frame: storing them, and warping them to match a crop."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from edgeseg.data.augmentation import AffineMatrix
from edgeseg.data.unlabelled.selection import UnlabelledFrame
from edgeseg.imaging.size import Size
from edgeseg.model_file.metadata import parse_stored
from edgeseg.model_file.training_state import DistillationArrays

FEATURE_CHANNELS = 64
TARGET_STRIDE = 8  # the side of one cell of a crop's targets, in pixels

# (classes + FEATURE_CHANNELS, rows, columns) over the whole frame: the logits, then the features.
TeacherTargets = NDArray[np.float16]


@dataclass(frozen=True)
class DistillationDataset:
    """The targets that a student trains on.

    Attributes:
        unlabelled: the unlabelled frames.
        labelled_targets: the targets of labelled samples, by index in the training split.
        unlabelled_targets: the targets of `unlabelled`, in order.
    """

    unlabelled: Sequence[UnlabelledFrame]
    labelled_targets: dict[int, TeacherTargets]
    unlabelled_targets: list[TeacherTargets]

    @classmethod
    def from_bytes(cls, content: bytes, source_name: object) -> "DistillationDataset":
        """Decode the result of `serialize_distillation_dataset`.

        Args:
            content: the serialized dataset.
            source_name: its file, for error messages.
        """
        arrays = parse_stored(dict(np.load(io.BytesIO(content))), DistillationArrays, source_name)
        sample_indices = arrays.sample_indices.tolist()
        teacher_targets = list(arrays.teacher_targets)
        jpegs = np.split(arrays.jpeg_bytes, arrays.jpeg_end_offsets)[:-1]
        frames = [UnlabelledFrame(jpeg.tobytes()) for jpeg in jpegs]
        return cls(
            frames,
            dict(zip(sample_indices, teacher_targets, strict=False)),
            teacher_targets[len(sample_indices) :],
        )


def serialize_distillation_dataset(
    sample_indices: list[int],
    unlabelled: Sequence[UnlabelledFrame],
    teacher_targets: NDArray[np.float16],
) -> bytes:
    """Return the content of a run's resume.course.

    Args:
        sample_indices: the index in the training split of each labelled sample that has targets.
        unlabelled: the unlabelled frames.
        teacher_targets: the stacked targets of those samples, and then of `unlabelled`.
    """
    jpegs = [frame.jpeg for frame in unlabelled]
    arrays = DistillationArrays(
        sample_indices=np.asarray(sample_indices),
        teacher_targets=teacher_targets,
        jpeg_bytes=np.frombuffer(b"".join(jpegs), np.uint8),
        jpeg_end_offsets=np.cumsum(list(map(len, jpegs)), dtype=int),
    )
    np.savez(content := io.BytesIO(), **arrays.serialize())
    return content.getvalue()


def compute_target_grid(sides: Sequence[int]) -> list[int]:
    """Return the number of target cells along each of `sides`, which are in pixels."""
    return [-(-side // TARGET_STRIDE) for side in sides]


def crop_teacher_targets(
    teacher_targets: TeacherTargets, frame_size: Size, affine_matrix: AffineMatrix, crop_size: Size
) -> NDArray[np.float32]:
    """Resample a frame's targets to the cells of a crop.

    Args:
        teacher_targets: float16, (channels, rows, columns), over the whole frame.
        frame_size: the frame's size in pixels.
        affine_matrix: (2, 3), from the frame's pixel coordinates to the crop's.
        crop_size: the crop's size in pixels.

    Returns:
        float32, (channels + 1, crop rows, crop columns). The last channel is 1 inside the frame and
        0 outside.
    """
    x_centers, y_centers = (
        (np.arange(cell_count) + 0.5) * side / cell_count - 0.5
        for side, cell_count in zip(crop_size, compute_target_grid(crop_size), strict=True)
    )
    crop_points = np.dstack(np.meshgrid(x_centers, y_centers))
    frame_points = cv2.transform(crop_points, cv2.invertAffineTransform(affine_matrix))
    sampling_grid = torch.from_numpy((frame_points + 0.5) / frame_size * 2 - 1).float()
    values = functional.grid_sample(
        torch.from_numpy(teacher_targets).float()[None],
        sampling_grid[None],
        padding_mode="border",
        align_corners=False,
    )
    return torch.cat([values[0], (sampling_grid.abs() <= 1).all(-1)[None]]).numpy()
