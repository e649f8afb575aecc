"""The ROS 2 node. See docs/ros.md."""

import array
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import av
import numpy as np
import rclpy
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from numpy.typing import NDArray
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node
from rclpy.qos import DurabilityPolicy, QoSProfile, qos_profile_sensor_data
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import Header

from edgeseg.errors import EdgesegError, get_first_line
from edgeseg.runtime.ros.health import HealthMonitor
from edgeseg.runtime.segmenter import Segmenter
from edgeseg.runtime.streaming.decoding.h264 import H264Decoder
from edgeseg.runtime.streaming.decoding.pixel_conversion import PixelConverter
from edgeseg.runtime.streaming.latest_queue import LatestItemQueue
from edgeseg.runtime.streaming.ros_messages import (
    build_image_fields,
    build_label_info,
    decode_image_message,
    is_h264,
    quantize_confidence,
)

LATCHED_QOS = QoSProfile(depth=1, durability=DurabilityPolicy.TRANSIENT_LOCAL)
QUEUE_DEPTH = 2  # The default reliable QoS also matches best-effort subscribers.
STATUS_INTERVAL_SECONDS = 1.0


class _ReceivedMessage(NamedTuple):
    arrival_time: float  # seconds, from `time.monotonic`
    message: Any
    video_frame: av.VideoFrame | None = None  # decoded from an H.264 message


class SegmentationNode(Node):
    """Segments the latest message of an image topic on a worker thread, and drops older ones.

    Args:
        **options: passed to `rclpy.node.Node`.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__("edgeseg", **options)
        model = self._declare_read_only("model", "", "A model file or an engine. Required.")
        backend = self._declare_read_only("backend", "auto", "As `edgeseg run --backend`.")
        topic = self._declare_read_only("image", "image", "The camera's topic.")
        is_compressed = self._declare_read_only(
            "compressed", False, "The topic's type is CompressedImage."
        )
        has_confidence = self._declare_read_only("confidence", False, "Publish ~/confidence.")
        input_range = self._declare_read_only(
            "input_range", "", "LOW:HIGH or auto; by default the model's."
        )
        if not model:
            raise EdgesegError(
                "The parameter model is required, and is empty or not set.",
                "Give a model file with -p model:=robot.onnx, or the starter with "
                "-p model:=sasformer_b0.",
            )

        self._segmenter = Segmenter(model, backend, input_range=input_range or None)
        self.get_logger().info(f"Running {self._segmenter}.")
        self._mask_publisher = self.create_publisher(Image, "~/mask", QUEUE_DEPTH)
        self._overlay_publisher = self.create_publisher(Image, "~/overlay", QUEUE_DEPTH)
        self._confidence_publisher = None
        if has_confidence:  # This rejects a model without confidence, and compiles the kernel.
            _ = self._segmenter(np.zeros((8, 8, 3), np.uint8)).confidence
            self._confidence_publisher = self.create_publisher(Image, "~/confidence", QUEUE_DEPTH)
        self._publish_labels()

        self._health = HealthMonitor()
        self._diagnostics_publisher = self.create_publisher(
            DiagnosticArray, "/diagnostics", QUEUE_DEPTH
        )
        self.create_timer(STATUS_INTERVAL_SECONDS, self._publish_status)
        self._queue: LatestItemQueue[_ReceivedMessage] = LatestItemQueue()
        self._decoder = H264Decoder[_ReceivedMessage]()
        self._converter = PixelConverter(self._segmenter.input_range, "The H.264 frame")
        is_compressed = is_compressed or self.resolve_topic_name(topic).endswith("/compressed")
        self.create_subscription(
            CompressedImage if is_compressed else Image,
            topic,
            self._receive_message,
            qos_profile_sensor_data,
        )
        self._worker = threading.Thread(
            target=self._process_queue, name="edgeseg-node", daemon=True
        )
        self._worker.start()

    def destroy_node(self) -> None:
        self._queue.close()
        self._worker.join()
        self._segmenter.close()
        super().destroy_node()

    def _declare_read_only(self, name: str, default: Any, description: str) -> Any:
        descriptor = ParameterDescriptor(description=description, read_only=True)
        return self.declare_parameter(name, default, descriptor).value

    def _build_header(self) -> Any:
        return Header(stamp=self.get_clock().now().to_msg())

    def _publish_labels(self) -> None:
        if len(self._segmenter.classes) > 256:
            self.get_logger().warning(
                "With over 256 classes, masks are mono16, which Nav2 cannot read."
            )
        try:
            from vision_msgs.msg import LabelInfo, VisionClass
        except ImportError:
            self.get_logger().warning(
                "There is no ~/labels, which Nav2 needs: install vision_msgs."
            )
            return
        labels = build_label_info(
            self._build_header(), self._segmenter.classes, LabelInfo, VisionClass
        )
        self.create_publisher(LabelInfo, "~/labels", LATCHED_QOS).publish(labels)

    @contextmanager
    def _report_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # An invalid frame must not stop the node.
            if self.context.ok():
                error_message = (
                    str(error) if isinstance(error, EdgesegError) else get_first_line(error)
                )
                self._health.record_error(error_message)
                self.get_logger().error(error_message, throttle_duration_sec=5)

    def _receive_message(self, message: Any) -> None:
        received = _ReceivedMessage(time.monotonic(), message)
        if not is_h264(message):
            self._queue.put_item(received)
            return
        with self._report_errors():  # Frames depend on each other, so none is dropped undecoded.
            for video_frame, frame_message in self._decoder.decode_message(message.data, received):
                self._queue.put_item(frame_message._replace(video_frame=video_frame))

    def _process_queue(self) -> None:
        while received := self._queue.get_item():
            with self._report_errors():
                self._segment_message(*received)

    def _segment_message(
        self, arrival_time: float, message: Any, video_frame: av.VideoFrame | None
    ) -> None:
        if video_frame is None:
            pixels, pixel_format = decode_image_message(message, self._segmenter.input_range)
        else:
            pixels, pixel_format = self._converter.convert_to_bgr(video_frame), "bgr"
        result = self._segmenter(pixels, colour=pixel_format)
        self._mask_publisher.publish(_build_image_message(message.header, result.mask))
        self._health.record_frame(time.monotonic() - arrival_time)
        if self._confidence_publisher:
            self._confidence_publisher.publish(
                _build_image_message(message.header, quantize_confidence(result.confidence))
            )
        if self._overlay_publisher.get_subscription_count():
            self._overlay_publisher.publish(
                _build_image_message(message.header, result.overlay(pixels, legend=True))
            )

    def _publish_status(self) -> None:
        level, message, values = self._health.get_status(self._queue.dropped_count)
        status = DiagnosticStatus(
            level=bytes([level]),
            name=self.get_fully_qualified_name().lstrip("/"),
            message=message,
            hardware_id=f"{self._segmenter.device}, {self._segmenter.backend}",
            values=[KeyValue(key=key, value=value) for key, value in values.items()],
        )
        self._diagnostics_publisher.publish(
            DiagnosticArray(header=self._build_header(), status=[status])
        )


def _build_image_message(header: Any, pixels: NDArray[Any]) -> Any:
    fields = build_image_fields(pixels)
    # rclpy validates any other sequence type one byte at a time.
    fields["data"] = array.array("B", fields["data"].tobytes())
    return Image(header=header, **fields)


def run_node(arguments: list[str]) -> None:
    """Run the node until it is interrupted or ROS shuts down.

    Args:
        arguments: ROS command-line arguments, such as ["-p", "model:=robot.onnx"].
    """
    try:
        # Without this flag, ROS would ignore `-p model:=...` and only log a warning.
        rclpy.init(args=["edgeseg", "--ros-args", *arguments])
        node = SegmentationNode()
    except EdgesegError:
        raise
    except Exception as error:  # rclpy's argument, name and type errors share no base class.
        raise EdgesegError(f"ROS cannot start the node: {get_first_line(error)}") from error
    try:
        with suppress(KeyboardInterrupt, ExternalShutdownException):
            rclpy.spin(node)
    finally:
        node.destroy_node()
        rclpy.try_shutdown()
