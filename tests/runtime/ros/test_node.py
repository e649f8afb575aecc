"""The node in a child process, with a real rclpy. See `make test-ros`."""

import array
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import cv2
import numpy as np
import pytest

from edgeseg.runtime.streaming.ros_messages import build_image_fields
from tests.support.cameras import encode_h264, make_serial_image

rclpy = pytest.importorskip("rclpy", reason="needs ROS 2; see `make test-ros`")
from diagnostic_msgs.msg import DiagnosticArray  # noqa: E402
from rclpy.qos import qos_profile_sensor_data  # noqa: E402
from sensor_msgs.msg import CompressedImage, Image  # noqa: E402

pytestmark = pytest.mark.slow

os.environ |= {"ROS_AUTOMATIC_DISCOVERY_RANGE": "LOCALHOST", "ROS_DOMAIN_ID": "87"}


def build_command(*parameters):
    pairs = (word for parameter in parameters for word in ("-p", parameter))
    return [sys.executable, "-m", "edgeseg", "ros", *["--ros-args"] * (len(parameters) > 1), *pairs]


@contextmanager
def run_node_process(*parameters, stop=signal.SIGINT):
    rclpy.init()
    with subprocess.Popen(build_command(*parameters)) as process:
        try:
            yield rclpy.create_node("camera")
        finally:
            rclpy.shutdown()
            process.send_signal(stop)
    assert process.returncode == 0


def subscribe(node, message_type, topic):
    messages = []
    node.create_subscription(message_type, topic, messages.append, qos_profile_sensor_data)
    return messages


def publish_until(node, publisher, message, condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        publisher.publish(message)
        for _ in range(5):
            rclpy.spin_once(node, timeout_sec=0.02)


def test_masks_keep_camera_header_after_invalid_frame(tiny_model, segment):
    fields = build_image_fields(make_serial_image(5))
    frame = Image(**fields | {"data": array.array("B", fields["data"].tobytes())})
    frame.header.frame_id, frame.header.stamp.nanosec = "left_optical", 123
    with run_node_process(f"model:={tiny_model}", "image:=/left", "confidence:=true") as node:
        camera = node.create_publisher(Image, "/left", qos_profile_sensor_data)
        masks, confidences = (
            subscribe(node, Image, f"/edgeseg/{name}") for name in ("mask", "confidence")
        )
        reports = subscribe(node, DiagnosticArray, "/diagnostics")

        def has_status(text):
            return lambda: any(text in report.status[0].message for report in reports)

        publish_until(node, camera, Image(encoding="32FC1"), has_status("32FC1"))
        publish_until(node, camera, frame, lambda: masks and confidences)
        overlays = subscribe(node, Image, "/edgeseg/overlay")
        publish_until(node, camera, frame, lambda: overlays and has_status("Segmenting")())
    expected = segment(make_serial_image(5))
    assert masks[0].header == confidences[0].header == overlays[0].header == frame.header
    assert [messages[0].encoding for messages in (masks, confidences, overlays)] == [
        "mono8",
        "mono8",
        "bgr8",
    ]
    np.testing.assert_array_equal(masks[0].data, expected.mask.ravel())
    np.testing.assert_allclose(confidences[0].data, 255 * expected.confidence.ravel(), atol=1)


def test_compressed_topic_is_detected_by_name(tiny_model):
    frame = CompressedImage(
        format="jpeg", data=cv2.imencode(".jpg", make_serial_image(5))[1].tobytes()
    )
    with run_node_process(
        f"model:={tiny_model}", "image:=/left/compressed", stop=signal.SIGTERM
    ) as node:
        camera = node.create_publisher(CompressedImage, "/left/compressed", 1)
        masks = subscribe(node, Image, "/edgeseg/mask")
        publish_until(node, camera, frame, lambda: masks)
    assert (masks[0].height, masks[0].width) == make_serial_image(5).shape[:2]


def test_input_range_parameter_scales_16_bit_images(tiny_model, segment):
    fields = build_image_fields(make_serial_image(5)[..., 0].astype(np.uint16) * 4)
    frame = Image(**fields | {"data": array.array("B", fields["data"].tobytes())})
    with run_node_process(f"model:={tiny_model}", "image:=/left", "input_range:=0:1020") as node:
        camera = node.create_publisher(Image, "/left", qos_profile_sensor_data)
        masks = subscribe(node, Image, "/edgeseg/mask")
        publish_until(node, camera, frame, lambda: masks)
    np.testing.assert_array_equal(masks[0].data, segment(make_serial_image(5)).mask.ravel())


def test_h264_topic_yields_masks_and_skips_frames_after_a_lost_message(tiny_model):
    with run_node_process(f"model:={tiny_model}", "image:=/left/compressed") as node:
        camera = node.create_publisher(CompressedImage, "/left/compressed", 20)
        masks, packets = subscribe(node, Image, "/edgeseg/mask"), encode_h264(14)
        messages = [CompressedImage(format="h264", data=content) for _, content in packets]
        for serial, message in enumerate(messages):
            message.header.stamp.sec = serial

        def get_serials():
            return {mask.header.stamp.sec for mask in masks}

        publish_until(node, camera, messages[0], get_serials)
        for message in messages[1:8] + messages[9:]:
            camera.publish(message)
            time.sleep(0.1)
            rclpy.spin_once(node, timeout_sec=0.1)
        publish_until(node, camera, messages[0], lambda: 13 in get_serials())
    assert get_serials() == {*range(8), 12, 13}


@pytest.mark.parametrize(
    ("parameter", "cause"),
    [
        ("model:=gone.onnx", "does not exist"),
        ("confidence:=7", "BOOL"),
        ("model", "parse"),
        ("image:=/left", "model is required"),
        ("model:=''", "model is required"),
    ],
)
def test_invalid_parameter_exits_without_traceback(parameter, cause):
    process = subprocess.run(build_command(parameter), capture_output=True, text=True)
    assert process.returncode == 1
    assert cause in process.stderr
    assert "Traceback" not in process.stderr
