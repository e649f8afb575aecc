"""Colour, bit depth, interlacing and damage in decoded video."""

import io
from fractions import Fraction
from pathlib import Path

import av
import av.filter
import cv2
import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from edgeseg import EdgesegError, Size, run
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.errors import InputRangeError
from edgeseg.runtime.streaming.decoding.mjpeg import is_mjpeg_frame_damaged
from edgeseg.runtime.streaming.decoding.pixel_conversion import PixelConverter
from edgeseg.runtime.streaming.sources import open_source
from edgeseg.runtime.streaming.sources.base import SourceOptions
from tests.support.videos import read_frame_images

BGR = (40, 120, 200)
BT601, BT709, UNSPECIFIED = 6, 1, 2
LIMITED, FULL = 1, 2
JPEG = cv2.imencode(".jpg", SyntheticScene(0, Size(320, 240)).load()[0])[1].tobytes()


def encode_video(name, codec_name, video_frames, options=None, **attributes):
    with av.open(name, "w") as container:
        stream = container.add_stream(codec_name, 25, options)
        first = video_frames[0]
        size = {"width": first.width, "height": first.height, "pix_fmt": first.format.name}
        for attribute, value in (size | attributes).items():
            setattr(stream.codec_context, attribute, value)
        for video_frame in video_frames:
            container.mux(stream.encode(video_frame))
        container.mux(stream.encode())
    return name


def make_yuv_frame(yuv, pixel_format, width=64, height=48):
    planes = np.array(yuv, np.uint8)[:, None, None] * np.ones((height, width), np.uint8)
    return av.VideoFrame.from_ndarray(planes, "yuv444p").reformat(format=pixel_format)


@pytest.mark.parametrize(
    ("size", "colorspace", "yuv"),
    [
        ((1280, 720), UNSPECIFIED, (129, 85, 166)),
        ((720, 1280), UNSPECIFIED, (129, 85, 166)),
        ((720, 576), UNSPECIFIED, (132, 81, 169)),
        ((1280, 720), BT601, (132, 81, 169)),
        ((64, 48), BT709, (129, 85, 166)),
    ],
)
def test_untagged_video_is_bt709_only_at_hd_sizes(size, colorspace, yuv):
    video_frame = make_yuv_frame(yuv, "yuv420p", *size)
    (image,) = read_frame_images(
        encode_video("a.mkv", "ffv1", [video_frame], colorspace=colorspace)
    )
    np.testing.assert_allclose(image[0, 0], BGR, atol=3)


@pytest.mark.parametrize(
    ("codec_name", "pixel_format"),
    [
        ("rawvideo", "nv12"),
        ("rawvideo", "nv21"),
        ("rawvideo", "yuyv422"),
        ("ffv1", "yuv420p"),
        ("ffv1", "yuv420p10le"),
        ("libx264", "nv12"),
    ],
)
def test_full_range_video_keeps_its_levels(codec_name, pixel_format):
    video_frame = make_yuv_frame((135, 74, 174), pixel_format)
    video_frame.color_range = FULL
    name = encode_video("a.mkv", codec_name, [video_frame], color_range=FULL)
    np.testing.assert_allclose(read_frame_images(name)[0][0, 0], BGR, atol=3)


def test_16_bit_video_needs_an_input_range():
    samples = np.tile(np.array([0, 400, 1020], np.uint16), (48, 22))
    name = encode_video("a.mkv", "ffv1", [av.VideoFrame.from_ndarray(samples, "gray16le")])
    with pytest.raises(InputRangeError, match="input_range"):
        read_frame_images(name)
    for input_range in ((0, 1020), "auto"):
        (frame,) = open_source(name, SourceOptions(input_range=input_range))
        assert frame.image[0, :3].tolist() == [[0] * 3, [100] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("pixel_format", "dtype", "channel_count"),
    [
        ("gray16be", "u2", 1),
        ("gray12le", "u2", 1),
        ("grayf32le", "f4", 1),
        ("rgb48le", "u2", 3),
        ("rgba64be", "u2", 4),
        ("gbrp16le", "u2", 3),
        ("gbrpf32le", "f4", 3),
    ],
)
def test_input_range_applies_to_stored_samples(pixel_format, dtype, channel_count):
    samples = np.tile(np.array([1200, 1120, 1040, 0][:channel_count], dtype), (6, 10, 1))
    video_frame = av.VideoFrame.from_ndarray(samples.squeeze(), pixel_format)
    image = PixelConverter((1000, 1255), "The frame").convert_to_bgr(video_frame)
    expected = BGR if channel_count > 1 else 200
    np.testing.assert_array_equal(image, np.broadcast_to(expected, (6, 10, 3)))


def test_10_bit_yuv_ignores_the_input_range():
    video_frame = make_yuv_frame((132, 81, 169), "yuv420p10le")
    image = PixelConverter((0, 9), "The frame").convert_to_bgr(video_frame)
    np.testing.assert_allclose(image[0, 0], BGR, atol=3)


@pytest.mark.parametrize("name", ["a.mp4", "a.avi"])
@pytest.mark.parametrize("field_order", ["tff", "bff"])
def test_interlaced_video_yields_one_progressive_frame_per_frame(name, field_order):
    images = np.zeros((6, 96, 160, 3), np.uint8)
    for index, image in enumerate(images):
        image[::2, 24 * index : 24 * index + 12] = 255
        image[1::2, 24 * index + 12 : 24 * index + 24] = 255
    graph, video_frames = av.filter.Graph(), []
    source = graph.add_buffer(width=160, height=96, format="yuv420p", time_base=Fraction(1, 25))
    graph.link_nodes(
        source, graph.add("setfield", field_order), graph.add("buffersink")
    ).configure()
    for image in images:
        graph.push(av.VideoFrame.from_ndarray(image, "bgr24").reformat(format="yuv420p"))
        video_frames.append(graph.pull())
    options = {"x264-params": f"{field_order}=1", "crf": "5"}
    encode_video(name, "libx264", video_frames, options, sample_aspect_ratio=Fraction(4, 3))
    frames = list(open_source(name))
    assert [frame.time - frames[0].time for frame in frames] == [
        Fraction(index, 25) for index in range(6)
    ]
    for index, frame in enumerate(frames):
        expected = np.broadcast_to(images[index, 0], frame.image.shape)
        assert np.abs(frame.image.astype(int) - expected)[8:-8].mean() < 4  # Combing gives 19.
        assert frame.pixel_aspect == Fraction(4, 3)


def write_mjpeg_video(name, contents):
    with av.open(name, "w") as container:
        stream = container.add_stream("mjpeg", 25)
        codec = stream.codec_context
        codec.width, codec.height, codec.pix_fmt = 320, 240, "yuvj420p"
        for index, content in enumerate(contents):
            packet = av.Packet(content)
            packet.stream, packet.time_base = stream, Fraction(1, 25)
            packet.pts = packet.dts = index
            container.mux(packet)
    return name


@pytest.mark.parametrize("name", ["a.avi", "a.mjpeg"])
@pytest.mark.parametrize(
    "damaged", [JPEG[:4000], JPEG[:4000] + bytes(1024) + JPEG[5024:]], ids=["truncated", "zeroed"]
)
def test_damaged_mjpeg_frame_is_skipped_and_reported(name, damaged):
    source, names = open_source(write_mjpeg_video(name, [JPEG, JPEG, damaged, JPEG])), []
    with pytest.raises(EdgesegError, match="damaged packet near frame 2"):
        names.extend(frame.name for frame in source)
    assert list(map(int, names)) == [0, 1, 3]
    source.raise_errors(2)
    with pytest.raises(EdgesegError, match="damaged packet"):
        source.raise_errors(3)


@settings(max_examples=50)
@given(start=st.integers(700, len(JPEG) - 1500), kept_count=st.sampled_from([0, 1400]))
def test_lost_block_is_detected_anywhere_in_a_jpeg(start, kept_count):
    assert is_mjpeg_frame_damaged(JPEG[:start] + bytes(kept_count) + JPEG[start + 1400 :])


def test_unusual_but_complete_mjpeg_frames_are_accepted():
    PIL.Image.new("L", (1024, 1024)).save(black := io.BytesIO(), "JPEG", optimize=True)
    without_tables = JPEG[: JPEG.index(b"\xff\xc4")] + JPEG[JPEG.index(b"\xff\xda") :]
    padded = JPEG[:-2] + bytes(9) + JPEG[-2:]
    for content in (JPEG[:-2], JPEG + bytes(999), padded, without_tables, black.getvalue()):
        assert not is_mjpeg_frame_damaged(content)


def test_tiff_pages_are_frames_with_unique_names(caplog):
    Path("in").mkdir()
    pages = [PIL.Image.new("L", (8, 8), level) for level in (10, 20, 30)]
    pages[0].save("in/a.tif", save_all=True, append_images=pages[1:])
    source = open_source("in/a.tif")
    assert (source.kind, source.frame_count) == ("images", 3)
    assert [(frame.name, frame.image[0, 0, 0]) for frame in source] == [
        ("a", 10),
        ("a_page0002", 20),
        ("a_page0003", 30),
    ]
    pages[0].save("in/a_page0002.png")
    pages[0].save("in/b.gif")
    assert len({frame.name for frame in open_source("in")}) == 4
    assert "1 image(s) in an unsupported format, such as in/b.gif" in caplog.text


def test_input_range_reaches_image_files():
    cv2.imwrite("a.png", np.array([[0, 400, 1020]], np.uint16))
    for source in ("a.png", ".", "*.png", ["a.png", "a.png"]):
        frame = next(iter(open_source(source, SourceOptions(input_range=(0, 1020)))))
        assert frame.image[0, :, 0].tolist() == [0, 100, 255]


@pytest.mark.slow
def test_run_keeps_the_class_and_fix_of_a_source_error(segment):
    cv2.imwrite("a.png", np.zeros((8, 8), np.uint8))
    cv2.imwrite("b.png", np.array([[0, 400, 1020]], np.uint16))
    with pytest.raises(InputRangeError) as error:
        run(segment, "*.png", masks="masks")
    assert error.value.cause.endswith("The output holds 1 frames.")
    assert "input_range='auto'" in error.value.fix
