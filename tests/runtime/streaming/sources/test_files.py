"""Image and video files with unusual names, metadata and damage."""

import struct
import zlib
from pathlib import Path

import av
import cv2
import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from edgeseg import EdgesegError, run
from edgeseg.files import get_natural_sort_key
from edgeseg.imaging.image_files import list_images, read_image, write_image
from edgeseg.runtime.streaming.sources import open_source
from tests.support.cameras import make_serial_image, read_serial
from tests.support.videos import read_frame_images, write_video


def write_serial_images(*names):
    for serial, name in enumerate(names):
        write_image(Path(name), make_serial_image(serial))


def test_sample_images_match_pillow(shared_data):
    paths = sorted((shared_data / "images").iterdir())
    assert list_images(shared_data / "images") == sorted(paths, key=get_natural_sort_key)
    for path in paths:
        with PIL.Image.open(path) as image:
            upright = PIL.ImageOps.exif_transpose(image)
            is_16_bit = image.mode.startswith("I")  # Pillow would clip these, not scale them.
            expected = np.array(upright)[..., None] / 257 if is_16_bit else upright.convert("RGB")
        image = read_image(path, (0, 65535))
        assert np.abs(image[..., ::-1] - np.array(expected, float)).mean() < 1.5, path


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp", ".tif"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied(suffix, orientation):
    pixels = np.kron(np.arange(6, dtype=np.uint8).reshape(2, 3) * 50, np.ones((16, 16), np.uint8))
    image = PIL.Image.fromarray(pixels).convert("RGB")
    image.getexif()[0x0112] = orientation
    image.save(path := Path(f"turned{suffix}"), exif=image.getexif())
    assert np.abs(read_image(path) - np.array(PIL.ImageOps.exif_transpose(image), int)).mean() < 4


def test_oversized_image_is_rejected_from_its_header():
    content = bytearray(cv2.imencode(".png", make_serial_image(0))[1])
    content[16:24] = struct.pack(">II", 20_000, 20_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    Path("huge.png").write_bytes(content)
    with pytest.raises(EdgesegError, match="past the limit of 134,217,728 pixels"):
        read_image(Path("huge.png"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cut.jpg", "cut.png"])
def test_directory_skips_truncated_image_and_then_raises(cli_run, name):
    write_serial_images("in/a.png", "in/z.png")
    write_image(
        truncated_path := Path("in", name),
        np.random.default_rng(0).integers(256, size=(99, 99), dtype=np.uint8),
    )
    truncated_path.write_bytes(truncated_path.read_bytes()[: truncated_path.stat().st_size // 2])
    assert f"{name} cannot be decoded" in cli_run("in", "--masks", "masks").error
    assert sorted(path.name for path in Path("masks").iterdir()) == ["a.png", "z.png"]


@pytest.mark.slow
def test_glob_pattern_and_file_list_are_in_natural_order(segment, cli_run):
    names = ["été 1/f2.PNG", "été 1/f10.PNG", "été 2/f2.PNG"]
    write_serial_images(*names, "été 1/other.jpg")
    for source in ("été*/f*.PNG", "**/*.PNG", sorted(names)):
        assert [read_serial(result.image) for result in segment.stream(source)] == [0, 1, 2]
    assert cli_run(*names, "--masks", "masks", "--json").json["frames"] == 3
    assert len(list(Path("masks").iterdir())) == 3
    assert "no image matches" in cli_run("*.webp").error
    assert "Give one source" in cli_run("a.mp4", "b.mp4").error


@pytest.mark.parametrize("name", ["DRIVE [1].MP4", "vidéo: go!.mkv", "0"])
def test_existing_file_takes_precedence_over_other_source_types(clip, name):
    Path(name).write_bytes(clip.read_bytes())
    assert len(read_frame_images(name)) == 12


@pytest.mark.slow
def test_masks_follow_frame_size_change(segment):
    with Path("grows.h264").open("wb") as output_file:
        for shape in ((48, 64, 3), (96, 80, 3)):
            with av.open(
                write_video(Path("part.mp4"), [np.zeros(shape, np.uint8)] * 3)
            ) as container:
                bitstream_filter = av.BitStreamFilterContext(
                    "h264_mp4toannexb", container.streams.video[0]
                )
                output_file.writelines(
                    bytes(filtered)
                    for packet in container.demux()
                    for filtered in bitstream_filter.filter(packet)
                )
    run(segment, "grows.h264", "out.mp4", "masks")
    assert [mask.shape[:2] for mask in read_frame_images("masks")] == [(48, 64)] * 3 + [
        (96, 80)
    ] * 3
    assert len(read_frame_images("out.mp4")) == 6


def test_motion_jpeg_with_exif_is_read_upright():
    exif = PIL.Image.Exif()
    exif[0x010F], exif[0x0112] = "a maker", 6
    PIL.Image.fromarray(np.rot90(make_serial_image(5))).save("frame.jpg", exif=exif)
    Path("camera.mjpeg").write_bytes(3 * Path("frame.jpg").read_bytes())
    assert list(map(read_serial, read_frame_images("camera.mjpeg"))) == [5] * 3


@pytest.mark.parametrize("name", ["tagged.mkv", "tagged.avi", "tagged.mp4"])
def test_video_with_non_utf8_metadata_is_read(name):
    with av.open(name, "w") as container:
        stream = container.add_stream("mpeg4", 25)
        stream.codec_context.width, stream.codec_context.height = 192, 96
        container.metadata["title"] = stream.metadata["title"] = "cafX"
        container.mux(stream.encode(av.VideoFrame.from_ndarray(make_serial_image(5), "bgr24")))
        container.mux(stream.encode())
    content = Path(name).read_bytes()
    assert b"cafX" in content
    Path(name).write_bytes(content.replace(b"cafX", "café".encode("latin-1")))
    assert list(map(read_serial, read_frame_images(name))) == [5]


def test_raise_errors_ignores_frames_that_were_only_read_ahead():
    write_serial_images(*(f"in/{index}.png" for index in range(5)))
    Path("in/2.png").write_bytes(b"not a PNG")
    frames = iter(source := open_source("in"))
    source.raise_errors()
    assert [next(frames).name for _ in range(4)] == ["0", "1", "3", "4"]
    source.raise_errors(2)
    for frame_count in (3, None):
        with pytest.raises(EdgesegError, match=r"2\.png"):
            source.raise_errors(frame_count)
