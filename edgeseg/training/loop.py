"""The optimization loop, and the diagnosis of a step that diverges."""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from edgeseg.distributed import DistributedContext
from edgeseg.errors import EdgesegError
from edgeseg.model_file.metadata import Calibration
from edgeseg.model_file.training_state import ResumeState, TrainingStep
from edgeseg.models.network import Network, select_device
from edgeseg.parameters import format_parameter
from edgeseg.training.crops import CropDataset
from edgeseg.training.distillation.student import Student, compute_distillation_loss
from edgeseg.training.loss import TrainingModel, compute_class_weights, compute_segmentation_loss
from edgeseg.training.optimizers import build_optimizers, step_optimizers
from edgeseg.training.precision import DTYPES, autocast, select_dtype
from edgeseg.training.qat import QuantizationAwareModel
from edgeseg.training.recipe import Recipe
from edgeseg.training.sync_batch_norm import convert_to_sync_batch_norm

MAX_WORKERS = 8


class TrainingLoop:
    """Trains a network in place. Each step is seeded by its number, so no RNG state is saved.

    Args:
        network: the network to train.
        crops: the training examples.
        recipe: the schedule, optimizer and precision settings.
        context: the processes that divide each batch between them.
        calibration: the INT8 ranges for quantization-aware training, or None.
    """

    def __init__(
        self,
        network: Network,
        crops: CropDataset,
        recipe: Recipe,
        context: DistributedContext,
        calibration: Calibration | None,
    ) -> None:
        self.crops, self.recipe, self.context = crops, recipe, context
        self.step = TrainingStep(0, 0.0, 0.0, 0.0, 0.0)
        self.device = device = select_device()
        torch.manual_seed(recipe.seed)
        self.model: TrainingModel | QuantizationAwareModel = (
            QuantizationAwareModel(network, calibration, recipe.freeze_encoder)
            if calibration
            else (Student if crops.distillation_data else TrainingModel)(
                network, recipe.freeze_encoder
            )
        )
        self.model.to(device)
        if context.world_size > 1:
            convert_to_sync_batch_norm(self.model, context)
        self.dtype = DTYPES.get(recipe.precision) or select_dtype(device)
        if calibration:  # FP16 or BF16 would add rounding that the exported model does not have.
            self.dtype = torch.float32
        self.scaler = torch.amp.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.optimizers = build_optimizers(self.model, recipe, self.dtype)
        class_totals = crops.pixel_counts.sum(0)
        weights = (
            compute_class_weights(class_totals)
            if recipe.balance_classes
            else torch.ones(len(class_totals))
        )
        self.class_weights = weights.to(device)

    def get_state(self) -> ResumeState:
        """Return everything that is needed to resume after the current step."""
        return ResumeState(
            step=self.step,
            model_state=self.model.state_dict(),
            optimizer_states=[optimizer.state_dict() for optimizer in self.optimizers],
            scaler_state=self.scaler.state_dict(),
        )

    def restore_state(self, state: ResumeState) -> None:
        """Continue from a `state` that `get_state` returned."""
        self.step = state.step
        self.model.load_state_dict(state.model_state)
        for optimizer, optimizer_state in zip(self.optimizers, state.optimizer_states, strict=True):
            optimizer.load_state_dict(optimizer_state)
        if state.scaler_state:
            self.scaler.load_state_dict(state.scaler_state)

    def __iter__(self) -> Iterator[TrainingStep]:
        """Train, and yield after each step, until the recipe's steps or minutes have elapsed."""
        model: nn.Module = self.model
        if self.context.world_size > 1:
            # find_unused_parameters keeps DDP's gradient buckets fixed. The order of additions, and
            # so the weights, are then the same after resuming.
            model = DistributedDataParallel(
                model, broadcast_buffers=False, find_unused_parameters=True
            )
        start_time = time.monotonic() - self.step.seconds
        for images, labels, teacher_targets in self._load_batches():
            rate_factor = self.recipe.compute_learning_rate_factor(
                self.step.number, self.step.progress_fraction
            )
            try:
                loss = self._run_training_step(model, images, labels, teacher_targets, rate_factor)
            except torch.OutOfMemoryError as error:
                raise EdgesegError(
                    f"The GPU has too little memory for {len(images)} crops of "
                    f"{self.crops.crop_size}.",
                    f"Lower {format_parameter('batch')} or {format_parameter('crop')}, or divide "
                    "the batch between GPUs with torchrun.",
                ) from error
            # All processes get the same loss and rank 0's time, so they stop at the same step.
            elapsed_seconds = (time.monotonic() - start_time) * self.context.is_main_process
            mean_loss, seconds = self.context.all_reduce_sum(
                torch.tensor([loss / self.context.world_size, elapsed_seconds])
            ).tolist()
            number = self.step.number + 1
            progress_fraction = self.recipe.compute_progress_fraction(number, seconds)
            self.step = TrainingStep(
                number,
                seconds,
                progress_fraction,
                mean_loss,
                rate_factor * self.recipe.learning_rate,
            )
            yield self.step
            if progress_fraction == 1:
                return

    def _load_batches(self) -> Iterator[list[Tensor]]:
        batch, on_gpu = self.recipe.batch, self.device.type == "cuda"
        index_batches = (
            list(self.context.get_shard(range(step * batch, (step + 1) * batch)))
            for step in itertools.count(self.step.number)
        )
        core_count = (os.cpu_count() or 1) // int(os.getenv("LOCAL_WORLD_SIZE", "1"))
        worker_count = max(0, min(MAX_WORKERS, core_count - 1)) if on_gpu else 0
        for tensors in DataLoader(
            self.crops, batch_sampler=index_batches, num_workers=worker_count, pin_memory=on_gpu
        ):
            yield [tensor.to(self.device, non_blocking=True) for tensor in tensors]

    def _forward(self, model: nn.Module, images: Tensor) -> list[Tensor]:
        entropy = (self.recipe.seed, self.step.number, self.context.rank)
        torch.manual_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))
        with autocast(self.device, self.dtype):
            return model.train()(images)

    def _compute_loss(
        self, outputs: list[Tensor], labels: Tensor, teacher_targets: Tensor
    ) -> Tensor:
        weights, context = self.class_weights, self.context
        student_features = outputs.pop() if self.crops.distillation_data else None
        loss = compute_segmentation_loss(
            outputs, labels.long(), weights, context, self.recipe.overlap_loss
        )
        if student_features is None:
            return loss
        return loss + compute_distillation_loss(
            outputs[0], student_features, teacher_targets, weights, context
        )

    def _run_training_step(
        self,
        model: nn.Module,
        images: Tensor,
        labels: Tensor,
        teacher_targets: Tensor,
        rate_factor: float,
    ) -> float:
        """Update the weights at `rate_factor` of the peak rate, and return this process's loss."""
        loss = self._compute_loss(self._forward(model, images), labels, teacher_targets)
        self.scaler.scale(loss).backward()
        for optimizer in self.optimizers:
            self.scaler.unscale_(optimizer)
        gradient_norm = nn.utils.clip_grad_norm_(
            model.parameters(), self.recipe.clip_norm or torch.inf
        )
        # In FP16, some gradients overflow by design: the step is skipped and the scale is lowered.
        checked_value = loss if self.scaler.get_scale() > 1 else loss + gradient_norm
        if not self.context.all_reduce_sum(checked_value.detach()).isfinite():
            raise self._make_step_error(images)
        if gradient_norm.isfinite():
            step_optimizers(self.optimizers, rate_factor)
        self.scaler.update()
        model.zero_grad()
        return loss.item()

    def _make_step_error(self, images: Tensor) -> EdgesegError:
        is_fp16 = self.dtype == torch.float16
        cause = diagnose_divergence(self.model, lambda: self._forward(self.model, images), is_fp16)
        return self.make_divergence_error(self.step.number + 1, cause)

    def make_divergence_error(self, step_number: int, cause: str) -> EdgesegError:
        """Return the error for a run whose values are no longer finite.

        Args:
            step_number: the step that diverged.
            cause: a clause that names the value that is not finite.
        """
        fix = f"Start a new run with {format_parameter('learning_rate')} below "
        fix += str(self.recipe.learning_rate)
        if self.dtype == torch.float16:
            fix += f", or with {format_parameter('precision', 'fp32')}"
        return EdgesegError(f"Training diverged at step {step_number}: {cause}.", f"{fix}.")


def diagnose_divergence(model: nn.Module, forward: Callable[[], object], is_fp16: bool) -> str:
    """Return a clause that names the first weight or layer output that is not finite.

    Args:
        model: the model that is being trained.
        forward: repeats the forward pass of the step that diverged.
        is_fp16: whether that step ran in FP16.
    """
    overflowed_layers: list[str] = []

    def record_overflow(name: str, _: nn.Module, __: object, output: object) -> None:
        if isinstance(output, Tensor) and not output.isfinite().all():
            overflowed_layers.append(name)

    hooks = [
        layer.register_forward_hook(partial(record_overflow, name))
        for name, layer in model.named_modules()
    ]
    try:
        with torch.no_grad():
            forward()
    finally:
        for hook in hooks:
            hook.remove()
    for name, weight in model.named_parameters():
        if not weight.isfinite().all():
            return f"the weight {name.removeprefix('network.')} is not finite"
    if not overflowed_layers:
        return "the loss or its gradients overflowed"
    limit = ", past FP16's limit of 65504" if is_fp16 else ""
    return f"the layer {overflowed_layers[0].removeprefix('network.')} overflowed{limit}"
