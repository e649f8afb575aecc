"""The `train` function, which runs the stages of a training run in order."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from edgeseg.arguments import require_nonempty
from edgeseg.data.checks.report import require_trainable
from edgeseg.data.checks.scan import (
    SampleStatistics,
    StatisticsBySplit,
    get_most_common_size,
    stack_pixel_counts,
)
from edgeseg.data.class_matching import require_same_classes
from edgeseg.data.dataset import Dataset, open_dataset
from edgeseg.data.labels import camvid
from edgeseg.digest import compute_digest
from edgeseg.distributed import DistributedContext, init_distributed
from edgeseg.errors import EdgesegError
from edgeseg.files import PathLike
from edgeseg.imaging.input_range import (
    InputRange,
    InputRangeLike,
    format_input_range,
    parse_input_range,
)
from edgeseg.imaging.size import Size
from edgeseg.imaging.windows import measure_stretch_range
from edgeseg.model_file.training_state import RunInputs, serialize_run_identity
from edgeseg.models.network import Network
from edgeseg.parameters import format_parameter
from edgeseg.progress import ProgressCallback, ignore_progress
from edgeseg.training.crops import CropDataset, scan_samples_distributed
from edgeseg.training.distillation.preparation import DistillationPreparer
from edgeseg.training.distillation.targets import DistillationDataset
from edgeseg.training.geometry import (
    compute_scaled_size,
    inherit_input_size,
    resolve_flip_setting,
    select_input_and_crop_sizes,
)
from edgeseg.training.initializer import ModelInitializer
from edgeseg.training.loop import TrainingLoop
from edgeseg.training.qat import prepare_qat
from edgeseg.training.recipe import Recipe
from edgeseg.training.recipe_loading import apply_model_defaults
from edgeseg.training.run_directory import RunDirectory, list_sample_checksums
from edgeseg.training.tensorboard_logger import TensorBoardLogger
from edgeseg.training.validation import validate

SECONDS_BETWEEN_SAVES = 60
MAX_SAVE_TIME_FRACTION = 0.02

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingReport:
    """The result of a training run.

    Attributes:
        checkpoint: the checkpoint with the best validation mIoU.
        miou: its validation mIoU, in percent.
        steps: the number of steps in the run.
        seconds: the duration of the training loop, without the teacher's preparation.
        terms: the licence terms of the weights.
        teacher_miou: the teacher's validation mIoU, or None without a teacher.
    """

    checkpoint: Path
    miou: float
    steps: int
    seconds: float
    terms: str
    teacher_miou: float | None


def train(
    model: PathLike,
    data: PathLike,
    out: PathLike,
    recipe: Recipe | None = None,
    progress: ProgressCallback = ignore_progress,
    *,
    weights: PathLike | None = None,
    encoder: PathLike | None = None,
    teacher: PathLike | None = None,
    unlabelled: PathLike | Sequence[PathLike] = (),
    topic: str | None = None,
    input_range: InputRangeLike | None = None,
    resume: bool = False,
) -> TrainingReport:
    """Train an architecture, or fine-tune trained weights, on the GPU if PyTorch has one.

    Under `torchrun`, every process makes this call.

    Args:
        model: an architecture name, a checkpoint, or another library's model.
        data: the directory of a labelled dataset.
        out: the directory for the checkpoints and the logs.
        recipe: the training settings. The default is `Recipe()`.
        progress: called with a task's name, the completed amount and the total amount.
        weights: the trained weights to start from, if `model` is an architecture name.
        encoder: the directory or Hugging Face id of a pretrained encoder to start from.
        teacher: the directory or Hugging Face id of a pretrained ViT or DINOv2 to distill.
        unlabelled: videos, bags, images or directories, whose frames the teacher labels.
        topic: the image topic, for a bag that has several.
        input_range: (low, high), "LOW:HIGH" or "auto", for 16-bit and float images. It is stored in
            the checkpoints, and defaults to that of the trained weights.
        resume: whether to continue the run in `out`, which must have the same arguments. A new run
            starts if there is none.
    """
    require_nonempty(model=model, out=out, teacher=teacher, unlabelled=unlabelled, topic=topic)
    run_directory, recipe = RunDirectory(out), recipe or Recipe()
    parsed_range = parse_input_range(input_range)
    if (unlabelled or topic) and not teacher:
        raise EdgesegError(
            f"{format_parameter('unlabelled')} and {format_parameter('topic')} need a teacher.",
            f"Add {format_parameter('teacher', 'facebook/dinov2-small')}.",
        )
    if teacher and recipe.qat:
        raise EdgesegError(
            f"{format_parameter('qat', True)} takes no teacher; got "
            f"{format_parameter('teacher', str(teacher))}.",
            "Train with the teacher first, and then fine-tune the result with "
            f"{format_parameter('qat', True)}.",
        )
    with init_distributed() as context, ExitStack() as stack:
        run_on_rank_zero = context.run_on_rank_zero
        run_on_rank_zero(partial(run_directory.require_usable, resume))

        # Resolve the settings and check every input, before anything is written.
        initializer = ModelInitializer(model, weights, encoder, recipe.model)
        recipe = apply_model_defaults(recipe, initializer.config, initializer.weight_source)
        if trained := initializer.trained_metadata:
            recipe = inherit_input_size(recipe, trained) if recipe.qat else recipe
            parsed_range = parsed_range or trained.input_range
        dataset = open_dataset(data).with_input_range(parsed_range)
        _require_consistent(recipe, initializer, dataset, context)
        statistics = scan_training_data(dataset, context, progress)
        recipe = resolve_flip_setting(recipe, dataset.classes)
        network, crop_size = _build_network(initializer, recipe, dataset, statistics["train"])
        input_size = network.metadata.size
        inputs = _describe_inputs(network, initializer, dataset, statistics, parsed_range)
        preparer = None
        if teacher is not None:
            get_scaled_size = partial(
                compute_scaled_size, input_size=input_size, windows=recipe.windows
            )
            preparer = DistillationPreparer(
                teacher,
                unlabelled,
                topic,
                dataset,
                statistics,
                get_scaled_size,
                recipe.flip,
                progress,
            )
            run_on_rank_zero(partial(preparer.check_inputs, run_directory))
            inputs = preparer.extend_run_inputs(inputs)

        # Start the run, or check that it matches the one in the directory.
        identity = serialize_run_identity(recipe.model_dump(), inputs)
        checksums = list_sample_checksums(dataset, statistics)
        stack.enter_context(run_directory)
        run_on_rank_zero(partial(run_directory.acquire, identity, checksums, resume))

        history = run_on_rank_zero(run_directory.read_history)
        if not any(record.progress_fraction == 1 for record in history):
            distillation_data = None
            if preparer:
                distillation_data = DistillationDataset.from_bytes(
                    run_on_rank_zero(partial(preparer.prepare_dataset, run_directory)),
                    run_directory.distillation_data,
                )
                del preparer  # Frees the teacher's memory for the student.
            samples = dataset.get_split("train")
            pixel_counts = stack_pixel_counts(statistics["train"])
            crops = CropDataset(
                samples, pixel_counts, input_size, crop_size, recipe, distillation_data
            )
            calibration = prepare_qat(network, dataset, context, progress) if recipe.qat else None
            loop = TrainingLoop(network, crops, recipe, context, calibration)
            if state := run_on_rank_zero(run_directory.read_state):
                loop.restore_state(run_directory.parse_state(state))
                log.info("Resuming after step %d.", loop.step.number)
                del state
            _run_loop(loop, dataset, run_directory, progress)
        return run_on_rank_zero(partial(_finish_run, run_directory, network.metadata.terms))


def _build_network(
    initializer: ModelInitializer,
    recipe: Recipe,
    dataset: Dataset,
    statistics: Sequence[SampleStatistics],
) -> tuple[Network, Size]:
    """Return the initial network and the crop size, given the training split's `statistics`."""
    frame_size = get_most_common_size(statistics)
    input_size, crop_size = select_input_and_crop_sizes(recipe, initializer.config, frame_size)
    metadata = initializer.build_metadata(dataset, input_size, recipe.windows)
    if not recipe.windows:
        frame_sizes = [sample.size for sample in statistics if sample.size]
        metadata = replace(metadata, stretch_range=measure_stretch_range(frame_sizes, input_size))
    return initializer.build_network(metadata, recipe.seed), crop_size


def _describe_inputs(
    network: Network,
    initializer: ModelInitializer,
    dataset: Dataset,
    statistics: StatisticsBySplit,
    input_range: InputRange | None,
) -> RunInputs:
    """Return the digests that run.json stores. Changing them would stop old runs from resuming."""
    metadata, fingerprint = network.metadata, initializer.get_weight_fingerprint()
    pixel_counts = (stack_pixel_counts(split).tobytes() for split in statistics.values())
    return RunInputs(
        input_range=format_input_range(input_range) if input_range else None,
        architecture=metadata.architecture,
        network_digest=compute_digest([metadata.config, metadata.mean, *fingerprint]),
        data_digest=compute_digest([dataset.classes, *pixel_counts]),
    )


def _finish_run(run_directory: RunDirectory, terms: str) -> TrainingReport:
    run_directory.delete_resume_files()
    last_record = run_directory.read_history()[-1]
    return TrainingReport(
        checkpoint=run_directory.best,
        miou=run_directory.read_best_miou(),
        steps=last_record.step_number,
        seconds=last_record.seconds,
        terms=terms,
        teacher_miou=run_directory.read_teacher_miou(),
    )


def _run_loop(
    loop: TrainingLoop, dataset: Dataset, run_directory: RunDirectory, progress: ProgressCallback
) -> None:
    recipe, context, status = loop.recipe, loop.context, "Training"
    validation_count = recipe.count_due_validations(loop.step.number, loop.step.progress_fraction)
    next_save_time = time.monotonic() + SECONDS_BETWEEN_SAVES
    with ExitStack() as stack:
        logger = None
        if context.is_main_process:
            logger = stack.enter_context(
                closing(TensorBoardLogger(run_directory, loop.step.number))
            )
        for step in loop:
            progress(status, step.progress_fraction, 1)
            if logger:
                logger.log_step(step)
            due_count = recipe.count_due_validations(step.number, step.progress_fraction)
            if due_count > validation_count or step.progress_fraction == 1:
                validation_count, next_save_time = due_count, 0
                miou = validate(loop, dataset, run_directory, logger, progress)
                status = f"Training ({miou:.1f} mIoU at step {step.number})"
            # The state is saved after the checkpoints, so that a run that is killed between the two
            # writes the checkpoints again.
            if (
                context.is_main_process
                and step.progress_fraction < 1
                and (save_start_time := time.monotonic()) > next_save_time
            ):
                run_directory.save_state(loop.get_state())
                min_interval = (time.monotonic() - save_start_time) / MAX_SAVE_TIME_FRACTION
                next_save_time = save_start_time + max(SECONDS_BETWEEN_SAVES, min_interval)


def _require_consistent(
    recipe: Recipe, initializer: ModelInitializer, dataset: Dataset, context: DistributedContext
) -> None:
    if recipe.size:
        initializer.config.check_size(recipe.size)
    if recipe.synthetic and dataset.classes != camvid.CLASSES:
        raise EdgesegError(
            f"{format_parameter('synthetic', recipe.synthetic)} generates CamVid's classes, but "
            f"{dataset.root} has other classes.",
            f"Omit {format_parameter('synthetic')}.",
        )
    if recipe.batch % context.world_size:
        raise EdgesegError(
            f"{format_parameter('batch', recipe.batch)} cannot be divided between "
            f"{context.world_size} processes.",
            f"Use a multiple of {context.world_size}.",
        )
    if recipe.freeze_encoder and initializer.weight_source == "random":
        raise EdgesegError(
            f"{format_parameter('freeze_encoder', True)} needs weights for the encoder.",
            f"Give {format_parameter('encoder')} or {format_parameter('weights')}.",
        )
    if recipe.qat:
        if not initializer.trained_metadata:
            raise EdgesegError(
                f"{format_parameter('qat', True)} fine-tunes a trained model.",
                f"Give its checkpoint as {format_parameter('model')}.",
            )
        require_same_classes(initializer.trained_metadata.classes, dataset)
    if recipe.base and initializer.weight_source == "random":
        log.info(
            "The papers start from a pretrained encoder, but %s is not set.",
            format_parameter("encoder"),
        )


def scan_training_data(
    dataset: Dataset, context: DistributedContext, progress: ProgressCallback
) -> StatisticsBySplit:
    """Read the train and val splits once, check them, and return each sample's statistics.

    Args:
        dataset: the dataset to scan.
        context: the processes that divide the samples between them.
        progress: called after each of this process's samples.
    """
    statistics = {
        name: scan_samples_distributed(
            dataset.get_split(name), len(dataset.classes), context, progress
        )
        for name in ("train", "val")
    }
    require_trainable(dataset, statistics)
    return statistics
