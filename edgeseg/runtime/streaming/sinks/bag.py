"""A sink that writes masks to a ROS bag, with the headers of their frames."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rosbags.interfaces import (
    Qos,
    QosDurability,
    QosHistory,
    QosLiveliness,
    QosReliability,
    QosTime,
)
from rosbags.typesys import Stores, get_types_from_msg, get_typestore

from edgeseg.output_file import OutputFile, attribute_errors_to
from edgeseg.runtime.streaming.frame import NANOSECOND, Frame
from edgeseg.runtime.streaming.results import StreamResult
from edgeseg.runtime.streaming.ros_messages import IMAGE, build_image_fields, build_label_info
from edgeseg.runtime.streaming.sinks import Sink
from edgeseg.runtime.streaming.sinks.ros1_bag import Ros1BagWriter
from edgeseg.runtime.streaming.sinks.ros2_bag import Ros2BagWriter, claim_ros2_bag
from edgeseg.runtime.streaming.sinks.sync import BackgroundSync

MASK_TOPIC, LABEL_TOPIC = "/edgeseg/mask", "/edgeseg/labels"
LABEL_INFO, VISION_CLASS = "vision_msgs/msg/LabelInfo", "vision_msgs/msg/VisionClass"
MESSAGE_DEFINITIONS = {
    VISION_CLASS: "uint16 class_id\nstring class_name",
    LABEL_INFO: "std_msgs/Header header\nvision_msgs/VisionClass[] class_map\nfloat32 threshold",
}
UNSET_DURATION = QosTime(0, 0)
LATCHED_QOS = Qos(
    QosHistory.KEEP_LAST,
    1,
    QosReliability.RELIABLE,
    QosDurability.TRANSIENT_LOCAL,
    UNSET_DURATION,
    UNSET_DURATION,
    QosLiveliness.AUTOMATIC,
    UNSET_DURATION,
    avoid_ros_namespace_conventions=False,
)
# Writing stops while there is still disk space for the last checkpoint.
RESERVED_BYTES = 64 * 2**20

BagWriter = Ros1BagWriter | Ros2BagWriter


class _MaskRecorder:
    def __init__(self, writer: BagWriter, class_names: tuple[str, ...]) -> None:
        self.writer, self._is_ros1 = writer, isinstance(writer, Ros1BagWriter)
        self._class_names, self.frame_count = class_names, 0
        self._time_offset = self._last_time = 0  # ROS treats a time of zero as unset.
        self._typestore = typestore = get_typestore(
            Stores.ROS1_NOETIC if self._is_ros1 else Stores.ROS2_HUMBLE
        )
        for name, definition in MESSAGE_DEFINITIONS.items():
            typestore.register(get_types_from_msg(definition, name))

    def write_result(self, result: StreamResult) -> None:
        types, header = self._typestore.types, self._build_header(result.frame)
        recording_time = self._compute_recording_time(result.frame)
        if not self.frame_count:
            latch_options: Any = (
                {"latching": 1} if self._is_ros1 else {"offered_qos_profiles": [LATCHED_QOS]}
            )
            self._mask_connection = self.writer.add_connection(
                MASK_TOPIC, IMAGE, typestore=self._typestore
            )
            label_connection = self.writer.add_connection(
                LABEL_TOPIC, LABEL_INFO, typestore=self._typestore, **latch_options
            )
            label_info = build_label_info(
                header, self._class_names, types[LABEL_INFO], types[VISION_CLASS]
            )
            self._write_message(label_connection, label_info, recording_time)
        self._write_message(
            self._mask_connection,
            types[IMAGE](header, **build_image_fields(result.mask)),
            recording_time,
        )
        self.frame_count += 1

    def _compute_recording_time(self, frame: Frame) -> int:
        """Return nanoseconds that increase even if the source's clock restarts, for playback."""
        time = round((frame.recording_time or frame.time) / NANOSECOND)
        self._time_offset = max(self._time_offset, self._last_time + 1 - time)
        self._last_time = time + self._time_offset
        return self._last_time

    def _build_header(self, frame: Frame) -> Any:
        types, nanoseconds = self._typestore.types, max(0, round(frame.time / NANOSECOND))
        stamp = types["builtin_interfaces/msg/Time"](*divmod(nanoseconds, 10**9))
        sequence = [self.frame_count] if self._is_ros1 else []
        return types["std_msgs/msg/Header"](*sequence, stamp, frame.frame_id)

    def _write_message(self, connection: Any, message: Any, recording_time: int) -> None:
        serialize = (
            self._typestore.serialize_ros1 if self._is_ros1 else self._typestore.serialize_cdr
        )
        self.writer.write(connection, recording_time, serialize(message, connection.msgtype))


@contextmanager
def open_bag_sink(
    path: Path, class_names: tuple[str, ...], overwrite: bool, inputs: Sequence[Path]
) -> Iterator[Sink]:
    """Open a sink that writes the topics `MASK_TOPIC` and `LABEL_TOPIC`.

    Args:
        path: a ROS 1 bag if it ends in .bag, and otherwise a ROS 2 bag directory.
        class_names: the name of each class index.
        overwrite: whether existing output may be replaced.
        inputs: files that are never replaced.
    """
    recorder: _MaskRecorder | None = None
    is_consistent = False

    def write_result(result: StreamResult) -> None:
        nonlocal recorder, is_consistent
        with attribute_errors_to(path):
            if shutil.disk_usage(directory).free < RESERVED_BYTES + result.mask.nbytes:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            is_consistent = False  # After an error below, the bag stays at its last checkpoint.
            recorder = recorder or _MaskRecorder(create_writer(), class_names)
            recorder.write_result(result)
            if recorder.frame_count == 1:
                recorder.writer.prepare_checkpoint()()
            elif sync.is_due():
                sync.start_task(recorder.writer.prepare_checkpoint())
            is_consistent = True

    with ExitStack() as stack:
        sync = stack.enter_context(closing(BackgroundSync()))
        create_writer: Callable[[], BagWriter]
        if path.suffix == ".bag":
            output = stack.enter_context(OutputFile(path, overwrite=overwrite, inputs=inputs))
            create_writer = partial(Ros1BagWriter, output, sync)
            directory = output.staging_path.parent
        else:
            files = stack.enter_context(claim_ros2_bag(path, overwrite, inputs))
            create_writer, directory = partial(Ros2BagWriter, files), path
        try:
            yield write_result
        finally:
            if recorder:
                _close_writer(recorder.writer, sync, is_consistent, path)


def _close_writer(writer: BagWriter, sync: BackgroundSync, is_consistent: bool, path: Path) -> None:
    try:
        with attribute_errors_to(path):
            sync.wait_for_task()
            if is_consistent:
                writer.close()
    finally:
        with suppress(OSError):  # Data that could not be written cannot be flushed either.
            writer.abort()
