"""Conversions of serialized ROS messages, and bags as sources and sinks."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from rosbags import rosbag1, rosbag2
from rosbags.highlevel import AnyReader
from rosbags.typesys import Stores, get_typestore

from edgeseg import EdgesegError, run
from edgeseg.errors import InputRangeError
from edgeseg.imaging.pixel_formats import PIXEL_FORMATS
from edgeseg.runtime.streaming.decoding.h264 import H264Decoder
from edgeseg.runtime.streaming.ros_messages import (
    COMPRESSED_IMAGE,
    IMAGE,
    build_image_fields,
    decode_image_message,
    quantize_confidence,
)
from edgeseg.runtime.streaming.sources import open_source
from tests.support.cameras import encode_h264, make_serial_image, read_serial
from tests.support.videos import read_frame_images

ROS1, ROS2 = get_typestore(Stores.ROS1_NOETIC), get_typestore(Stores.ROS2_HUMBLE)
START_SECONDS = 1_700_000_000
BGR = (40, 120, 200)
Y, U, V = 132, 81, 169  # the same colour


def make_header(typestore=ROS2, nanoseconds=0):
    stamp = typestore.types["builtin_interfaces/msg/Time"](START_SECONDS, nanoseconds)
    return typestore.types["std_msgs/msg/Header"](*[0] * (typestore is ROS1), stamp, "left_optical")


def round_trip_message(message_type, **fields):
    return ROS2.deserialize_cdr(
        ROS2.serialize_cdr(ROS2.types[message_type](make_header(), **fields), message_type),
        message_type,
    )


def make_image_message(encoding, rows, padding=0, is_bigendian=0, **changes):
    """8x4 pixels, from the bytes of each row."""
    rows = np.pad(np.array(rows, np.uint8), ((0, 0), (0, padding)))
    fields = {"height": 4, "width": 8, "step": rows.shape[1], "data": rows.ravel()} | changes
    return round_trip_message(IMAGE, encoding=encoding, is_bigendian=is_bigendian, **fields)


def decode_to_bgr(message, input_range=None):
    pixels, pixel_format = decode_image_message(message, input_range)
    return PIXEL_FORMATS[pixel_format].to_bgr(pixels)


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize(
    ("encoding", "rows", "is_bigendian"),
    [
        ("bgr8", [BGR * 8] * 4, 0),
        ("8UC3", [BGR * 8] * 4, 0),
        ("rgb8", [BGR[::-1] * 8] * 4, 0),
        ("rgba8", [(*BGR[::-1], 0) * 8] * 4, 0),
        ("bgr16", [(1, 40, 2, 120, 3, 200) * 8] * 4, 0),
        ("rgb16", [(200, 1, 120, 2, 40, 3) * 8] * 4, 1),
        ("yuv422", [(U, Y, V, Y) * 4] * 4, 0),
        ("yuv422_yuy2", [(Y, U, Y, V) * 4] * 4, 0),
        ("nv12", [(Y,) * 8] * 4 + [(U, V) * 4] * 2, 0),
        ("nv21", [(Y,) * 8] * 4 + [(V, U) * 4] * 2, 0),
        ("16UC3", [(1, 40, 2, 120, 3, 200) * 8] * 4, 0),
        ("bayer_grbg8", [(120, 200) * 4, (40, 120) * 4] * 2, 0),
        ("bayer_bggr16", [(0, 40, 0, 120) * 4, (0, 120, 0, 200) * 4] * 2, 0),
    ],
)
def test_each_encoding_decodes_to_same_color(encoding, rows, is_bigendian, padding):
    pixels = decode_to_bgr(make_image_message(encoding, rows, padding, is_bigendian))
    np.testing.assert_allclose(pixels, np.broadcast_to(BGR, (4, 8, 3)), atol=3)


@pytest.mark.parametrize(
    ("description", "stored"),
    [
        ("png", [[BGR]]),
        ("rgb8; png compressed bgr8", [[BGR]]),
        ("rgb8; png compressed rgb8", [[BGR[::-1]]]),
        ("bayer_bggr8; png compressed ", [[[40], [120]], [[120], [200]]]),
        ("bayer_bggr8; png compressed bayer_bggr8", [[[40], [120]], [[120], [200]]]),
        ("bayer_bggr8; png compressed bgr8", [[BGR]]),
    ],
)
def test_compressed_image_follows_format_field(description, stored):
    content = cv2.imencode(".png", np.tile(np.array(stored, np.uint8), (4, 4, 1)))[1]
    message = round_trip_message(COMPRESSED_IMAGE, format=description, data=content.ravel())
    assert (decode_to_bgr(message) == BGR).all()


@pytest.mark.parametrize(("stride", "step"), [(8, 8), (8, 24), (11, 11)])
def test_nv24_is_converted_to_bgr(stride, step):
    luma, chroma = np.zeros((4, stride), np.uint8), np.zeros((4, stride, 2), np.uint8)
    luma[:, :8], chroma[:, :8], chroma[3, 7] = Y, (U, V), 128
    message = make_image_message("nv24", [np.append(luma, chroma)], step=step)
    expected = np.full((4, 8, 3), BGR)
    expected[3, 7] = 135
    np.testing.assert_allclose(decode_to_bgr(message), expected, atol=1)


@pytest.mark.parametrize(("encoding", "stored"), [("rgb8", BGR[::-1]), ("bgr8", BGR)])
def test_compressed_tiff_has_the_cameras_channel_order(encoding, stored):
    content = cv2.imencode(".tiff", np.full((4, 8, 3), stored, np.uint8))[1].ravel()
    message = round_trip_message(
        COMPRESSED_IMAGE, format=f"{encoding}; tiff compressed ", data=content
    )
    assert (decode_to_bgr(message) == BGR).all()


@pytest.mark.parametrize(
    ("encoding", "dtype"),
    [
        ("mono16", "<u2"),
        ("mono16", ">u2"),
        ("16UC1", "<u2"),
        ("32FC1", "<f4"),
        ("png", "u2"),
        ("tiff", "u2"),
    ],
)
def test_high_bit_depth_message_requires_input_range(encoding, dtype):
    samples = np.tile(np.array([0, 400, 1020, 0], dtype), (4, 2))
    if encoding in ("png", "tiff"):
        content = cv2.imencode(f".{encoding}", samples)[1].ravel()
        message = round_trip_message(
            COMPRESSED_IMAGE, format=f"mono16; {encoding} compressed ", data=content
        )
    else:
        message = make_image_message(encoding, samples.view(np.uint8), 3, int(dtype[0] == ">"))
    with pytest.raises(InputRangeError, match="input_range"):
        decode_image_message(message)
    assert decode_to_bgr(message, (0, 1020))[3, :3].tolist() == [[0] * 3, [100] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        (make_image_message("16UC1", [(0,) * 16] * 4), "not a camera's colour"),
        (make_image_message("bgr8", [BGR * 8] * 3), "cannot be in 72 bytes"),
        (make_image_message("bgr8", [BGR * 8] * 4, step=8), "step of 8"),
        (make_image_message("bgr8", [BGR * 8] * 4, width=0), "cannot be in"),
        (
            round_trip_message(COMPRESSED_IMAGE, format="jpeg", data=np.zeros(0, np.uint8)),
            "decoded",
        ),
    ],
)
def test_invalid_message_is_rejected(message, cause):
    with pytest.raises(EdgesegError, match=cause):
        decode_image_message(message)


@pytest.mark.parametrize(("max_index", "encoding"), [(255, "mono8"), (300, "mono16")])
def test_mask_serialization_round_trips(max_index, encoding):
    mask = np.array([[0, 1, max_index], [2, 3, 4]], np.min_scalar_type(max_index))
    message = round_trip_message(IMAGE, **build_image_fields(mask))
    assert (message.encoding, message.step) == (encoding, 3 * mask.itemsize)
    np.testing.assert_array_equal(message.data.view(mask.dtype).reshape(2, 3), mask)
    assert quantize_confidence(np.array([[0.2, 1]], np.float32)).tolist() == [[51, 255]]


def write_bag(name, topics=("/left",)):
    """Five frames on each topic, raw on the first and compressed on the others."""
    typestore, plugin = ROS1 if name.endswith(".bag") else ROS2, rosbag2.StoragePlugin
    storage = plugin.MCAP if "mcap" in name else plugin.SQLITE3
    serialize = typestore.serialize_ros1 if typestore is ROS1 else typestore.serialize_cdr
    with (
        rosbag1.Writer(name)
        if typestore is ROS1
        else rosbag2.Writer(name, version=8, storage_plugin=storage)
    ) as bag:
        for topic in topics:
            message_type = IMAGE if topic == topics[0] else COMPRESSED_IMAGE
            connection = bag.add_connection(topic, message_type, typestore=typestore)
            for serial in range(5):
                compressed_fields = {
                    "format": "png",
                    "data": cv2.imencode(".png", make_serial_image(serial))[1].ravel(),
                }
                fields = (
                    build_image_fields(make_serial_image(serial))
                    if message_type == IMAGE
                    else compressed_fields
                )
                message = typestore.types[message_type](
                    make_header(typestore, 10**8 * serial + 1), **fields
                )
                bag.write(
                    connection,
                    START_SECONDS * 10**9 + 10**8 * serial + 77,
                    serialize(message, message_type),
                )
    return name


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "target"), [("in.bag", "out"), ("in", "out.bag"), ("in-mcap", "out")]
)
def test_bag_masks_keep_source_headers(segment, source, target):
    assert run(segment, write_bag(source), bag=target).frames == 5
    with AnyReader([Path(target)]) as bag:
        records = [
            (time, bag.deserialize(raw, entry.msgtype)) for entry, time, raw in bag.messages()
        ]
    (labels,) = (message for _, message in records if hasattr(message, "class_map"))
    assert [(entry.class_id, entry.class_name) for entry in labels.class_map] == [
        *enumerate(segment.classes)
    ]
    masks = [(time, message) for time, message in records if message is not labels]
    for serial, (time, mask) in zip(range(5), masks, strict=True):
        stamp = mask.header.stamp
        assert (stamp.sec, stamp.nanosec, time % 10**8) == (START_SECONDS, 10**8 * serial + 1, 77)
        assert (mask.header.frame_id, mask.encoding) == ("left_optical", "mono8")
        np.testing.assert_array_equal(mask.data, segment(make_serial_image(serial)).mask.ravel())


@pytest.mark.slow
def test_bag_with_several_cameras_requires_topic(cli_run, segment):
    write_bag("in", ["/left", "/right/compressed"])
    assert "one of: /left, /right/compressed" in cli_run("in").error
    assert "no images on /up" in cli_run("in", "--topic", "/up").error
    assert "never overwritten" in cli_run("in", "--topic", "left", "--bag", "in").error
    assert "of its own" in cli_run("in", "--topic", "left", "--bag", "a", "-o", "a/b.mp4").error
    for source in ("in", "in/in.db3"):
        results = segment.stream(source, "/right/compressed")
        assert [read_serial(result.image) for result in results] == list(range(5))
    assert run(segment, "in", "out.mp4", topic="/left", frames=1).frames == 1


@pytest.mark.parametrize("name", ["take#1", "take?1", "my%20drive"])
@pytest.mark.parametrize("is_compressed", [False, True])
def test_bag_path_may_contain_uri_metacharacters(name, is_compressed):
    directory = Path(write_bag("in")).rename(name)
    database, metadata = directory / f"{name}.db3", directory / "metadata.yaml"
    (directory / "in.db3").rename(database)
    text = metadata.read_text()
    if is_compressed:
        Path(f"{database}.zstd").write_bytes(rosbag2.reader.zstd.compress(database.read_bytes()))
        text = text.replace("compression_format: ''", "compression_format: zstd")
        text = text.replace("compression_mode: ''", "compression_mode: file")
    metadata.write_text(text.replace("in.db3", f"'{database.name}{'.zstd' * is_compressed}'"))
    for source in (directory, database, directory.absolute()):
        assert list(map(read_serial, read_frame_images(source))) == list(range(5))


@pytest.mark.parametrize("encoding", ["mono16", "16UC1"])
def test_bag_error_keeps_its_class_and_fix(encoding):
    message = make_image_message(encoding, [(0, 0, 0, 1) * 4] * 4)
    with rosbag2.Writer("in", version=8) as bag:
        connection = bag.add_connection("/left", IMAGE, typestore=ROS2)
        for timestamp in (1, 2):
            bag.write(connection, timestamp, ROS2.serialize_cdr(message, IMAGE))
    with pytest.raises(InputRangeError, match=r"Message 0 of /left: .* 1 more") as error:
        read_frame_images("in")
    assert "input_range" in error.value.fix


def write_h264_bag(packets):
    """Each message's stamp is its frame's serial number, in nanoseconds."""
    with rosbag2.Writer("in", version=8) as bag:
        connection = bag.add_connection("/left/image_compressed", COMPRESSED_IMAGE, typestore=ROS2)
        for index, (serial, content) in enumerate(packets):
            data = np.frombuffer(content, np.uint8)
            message = ROS2.types[COMPRESSED_IMAGE](make_header(ROS2, serial), "h264", data)
            bag.write(
                connection,
                START_SECONDS * 10**9 + index,
                ROS2.serialize_cdr(message, COMPRESSED_IMAGE),
            )
    return "in"


@pytest.mark.parametrize("b_frame_count", [0, 2])
def test_h264_bag_yields_every_frame_from_the_first_keyframe(b_frame_count, caplog):
    frames = list(open_source(write_h264_bag(encode_h264(20, f"bframes={b_frame_count}")[2:])))
    assert [read_serial(frame.image) for frame in frames] == list(range(6, 20))
    assert [(frame.time - START_SECONDS) * 10**9 for frame in frames] == list(range(6, 20))
    assert "Skipped 4 messages" in caplog.text


@pytest.mark.parametrize(
    ("lost_index", "kept_bytes", "cause"),
    [(2, 0, "follows a lost one"), (6, 0, "follows a lost one"), (8, 12, "is damaged")],
)
def test_h264_bag_skips_and_reports_frames_without_a_reference(lost_index, kept_bytes, cause):
    packets, serials = encode_h264(14), []
    serial, content = packets.pop(lost_index)
    if kept_bytes:
        packets.insert(lost_index, (serial, content[:kept_bytes]))
    with pytest.raises(EdgesegError, match=cause):
        serials.extend(read_serial(frame.image) for frame in open_source(write_h264_bag(packets)))
    assert serials == [*range(lost_index), *range(lost_index // 6 * 6 + 6, 14)]


@pytest.mark.parametrize(
    "parameters",
    [
        "keyint=99:cabac=0:8x8dct=0",
        "keyint=99:bframes=3",
        "cqm=jvt",
        "interlaced=1",
        "slices=3",
        "intra-refresh=1",
    ],
)
def test_h264_decoder_reports_no_gap_in_a_complete_stream(parameters):
    decoder, serials = H264Decoder(), []
    for serial, content in encode_h264(40, parameters):
        serials += [tag for _, tag in decoder.decode_message(content, serial)]
    assert serials + [tag for _, tag in decoder.flush_frames()] == list(range(40))


@pytest.mark.slow
def test_truncated_bag_error_suggests_reindex(cli_run):
    path = Path(write_bag("in.bag"))
    path.write_bytes(path.read_bytes()[:100_000])
    assert "rosbag reindex" in cli_run(path).error


@pytest.mark.slow
def test_full_disk_leaves_readable_bag(cli_run, clip, monkeypatch):
    free_byte_counts = iter([10**9] * 3 + [0])
    monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=next(free_byte_counts))
    )
    assert "No space left" in cli_run(clip, "--bag", "out").error
    with AnyReader([Path("out")]) as bag:
        assert bag.topics["/edgeseg/mask"].msgcount == 3
