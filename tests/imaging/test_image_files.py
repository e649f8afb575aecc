"""Decoding still images, and converting 16-bit and float ones to uint8."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest

from edgeseg import EdgesegError, Size
from edgeseg.data.synthetic.scene import SyntheticScene
from edgeseg.imaging.decoding import decode_image
from edgeseg.imaging.image_files import count_pages, list_images, read_image, read_pages
from edgeseg.imaging.input_range import convert_to_uint8, parse_input_range
from edgeseg.runtime.streaming.decoding.mjpeg import is_mjpeg_frame_damaged

GEOTIFF_TAGS = {33550: (1.0, 1.0, 0.0), 34735: (1, 1, 0, 0)}


@pytest.fixture(scope="module")
def image():
    return SyntheticScene(0, Size(320, 240)).load()[0]


@pytest.fixture(scope="module")
def jpeg(image):
    return cv2.imencode(".jpg", image)[1].tobytes()


def to_pillow(bgr):
    return PIL.Image.fromarray(bgr[..., ::-1])


@pytest.mark.parametrize("suffix", [".avif", ".jfif", ".jp2", ".ppm", ".bmp", ".JPG"])
def test_directory_lists_and_decodes_format(image, suffix):
    to_pillow(image).save(path := Path(f"a{suffix}"))
    assert list_images(Path()) == [path]
    assert np.abs(read_image(path) - image.astype(int)).mean() < 5


def test_damaged_avif_is_rejected(image):
    to_pillow(image).save(file := io.BytesIO(), "AVIF")
    header, marker, payload = file.getvalue().partition(b"mdat")
    with pytest.raises(EdgesegError, match="The image cannot be decoded"):
        decode_image(header + marker + bytes(len(payload)), "The image")


def test_16_bit_color_jpeg_2000_keeps_its_samples(image):
    expected = image.astype(np.uint16) * 4
    content = cv2.imencode(".jp2", expected, [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000])[1]
    np.testing.assert_array_equal(decode_image(content.tobytes(), "The image"), expected)


def test_pgm_is_decoded_as_gray(image):
    cv2.imwrite("a.pgm", image[..., 0])
    assert list_images(Path()) == [Path("a.pgm")]
    np.testing.assert_array_equal(read_image(Path("a.pgm")), image[..., [0, 0, 0]])


def test_jpeg_pixels_match_libjpeg_defaults(jpeg):
    expected = np.array(PIL.Image.open(io.BytesIO(jpeg)))[..., ::-1]
    np.testing.assert_array_equal(decode_image(jpeg, "The image"), expected)


@pytest.mark.parametrize("damage", ["truncated", "truncated_with_end_marker", "zeroed", "removed"])
@pytest.mark.parametrize("position", [0.1, 0.375, 0.7])
def test_damaged_jpeg_is_rejected(jpeg, damage, position):
    head, tail = jpeg[: int(position * len(jpeg))], jpeg[int(position * len(jpeg)) + 2048 :]
    content = {
        "truncated": head,
        "truncated_with_end_marker": head + b"\xff\xd9",
        "zeroed": head + bytes(2048) + tail,
        "removed": head + tail,
    }[damage]
    with pytest.raises(EdgesegError, match="The image cannot be decoded"):
        decode_image(content, "The image")


@pytest.mark.parametrize(
    "ending", [b"\x12\x34\x56\xff\xd9", bytes(999) + b"\xff\xd9", b"\xff\xd9pad"]
)
def test_jpeg_with_camera_padding_is_decoded(jpeg, ending):
    actual = decode_image(jpeg[:-2] + ending, "The image")
    np.testing.assert_array_equal(actual, decode_image(jpeg, "The image"))


@pytest.mark.parametrize("quirk", ["header_padding", "jfif_version", "scan_parameters"])
def test_harmless_jpeg_warning_does_not_hide_damage(jpeg, quirk):
    tables, scan = jpeg.index(b"\xff\xdb"), jpeg.index(b"\xff\xda")
    content = {
        "header_padding": jpeg[:tables] + bytes(2) + jpeg[tables:],
        "jfif_version": jpeg[:11] + b"\x02" + jpeg[12:],
        "scan_parameters": jpeg[: scan + 12] + bytes(1) + jpeg[scan + 13 :],
    }[quirk]
    expected = decode_image(jpeg, "The image")
    np.testing.assert_array_equal(decode_image(content, "The image"), expected)
    damaged = content[:4000] + content[6048:]
    with pytest.raises(EdgesegError, match="The image cannot be decoded"):
        decode_image(damaged, "The image")
    assert [is_mjpeg_frame_damaged(frame) for frame in (content, damaged)] == [False, True]


@pytest.mark.parametrize("interval", [1, 7, 20])
@pytest.mark.parametrize("is_gray", [True, False])
def test_padding_before_restart_marker_does_not_hide_damage(image, interval, is_gray):
    pixels = image[:-3, :-5, 0] if is_gray else image[:-3, :-5]
    clean = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_RST_INTERVAL, interval])[1].tobytes()
    padded = clean.replace(b"\xff\xd0", bytes(9) + b"\xff\xd0")
    expected = decode_image(clean, "The image")
    np.testing.assert_array_equal(decode_image(padded, "The image"), expected)
    assert not is_mjpeg_frame_damaged(padded)
    assert is_mjpeg_frame_damaged(padded[: len(padded) // 2])
    assert is_mjpeg_frame_damaged(padded[:4000] + padded[8096:])


@pytest.mark.parametrize("has_tables", [True, False])
def test_truncated_mjpeg_frame_in_zeroed_buffer_is_damaged(jpeg, has_tables):
    if not has_tables:
        jpeg = jpeg[: jpeg.index(b"\xff\xc4")] + jpeg[jpeg.index(b"\xff\xda") :]
    assert not is_mjpeg_frame_damaged(jpeg[:-2] + bytes(100_000))
    assert is_mjpeg_frame_damaged(jpeg[: len(jpeg) // 2] + bytes(100_000))


def test_mpo_with_zeroed_block_is_rejected(image):
    page = to_pillow(image)
    page.save(file := io.BytesIO(), "MPO", save_all=True, append_images=[page])
    content = file.getvalue()
    with pytest.raises(EdgesegError, match="a block of its pixel data is zeroed"):
        decode_image(content[:2000] + bytes(512) + content[2512:], "The image")


def test_optimized_jpeg_with_flat_area_is_decoded(image):
    letterboxed = np.pad(image, ((900, 0), (0, 0), (0, 0)))
    content = cv2.imencode(".jpg", letterboxed, [cv2.IMWRITE_JPEG_OPTIMIZE, 1])[1].tobytes()
    assert bytes(256) in content
    assert np.abs(decode_image(content, "The image") - letterboxed.astype(int)).mean() < 2


@pytest.mark.parametrize("mode", ["RGBA", "RGBX"])
def test_fourth_tiff_band_is_ignored(mode):
    PIL.Image.new(mode, (8, 8), (200, 150, 100, 90)).save("a.tif")
    assert read_image(Path("a.tif"))[0, 0].tolist() == [100, 150, 200]


def test_tiff_pages_are_read_and_overviews_are_not():
    first, second, third = (PIL.Image.new("L", (8, 8), level) for level in (10, 20, 30))
    with PIL.TiffImagePlugin.AppendingTiffWriter("a.tif", new=True) as file:
        for page, subfile_type in ((first, 0), (second, 1), (third, 2)):
            page.save(file, "TIFF", tiffinfo={254: subfile_type})
            file.newFrame()
    assert count_pages(Path("a.tif")) == 2
    assert [page[0, 0, 0] for page in read_pages(Path("a.tif"))] == [10, 30]


@pytest.mark.parametrize(
    "name", ["grey.png", "grey.tif", "grey.pgm", "bgr.png", "bgr.tif", "bgr.ppm"]
)
def test_10_bit_image_needs_input_range(image, name):
    expected = image[..., [0, 0, 0]] if "grey" in name else image
    cv2.imwrite(name, (image[..., 0] if "grey" in name else image).astype(np.uint16) * 4)
    with pytest.raises(EdgesegError, match=f"{name} has uint16 values .* input_range="):
        read_image(Path(name))
    np.testing.assert_array_equal(read_image(Path(name), (0, 1020)), expected)


@pytest.mark.parametrize("channels", [np.s_[..., 0], np.s_[...]], ids=["grey", "bgr"])
def test_float_tiff_has_scale_of_one(image, channels):
    cv2.imwrite("a.tif", image[channels] / np.float32(255), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    np.testing.assert_array_equal(read_image(Path("a.tif"))[channels], image[channels])


def test_16_bit_color_tiff_pages_are_read(image):
    pages = [image.astype(np.uint16) * 257, image[::-1].astype(np.uint16) * 257]
    cv2.imwritemulti("a.tif", pages)
    np.testing.assert_array_equal(list(read_pages(Path("a.tif"))), [image, image[::-1]])


def encode_tiff(*pages, byte_order="<"):
    """Encode (samples, tags) pairs with Deflate. `samples` is (height, width, bands)."""
    content = bytearray(b"II*\0" if byte_order == "<" else b"MM\0*") + bytes(4)
    link_position = 4
    for samples, tags in pages:
        height, width, band_count = samples.shape
        if tags.get(317) == 2:
            samples = np.diff(samples, axis=1, prepend=np.zeros_like(samples[:, :1]))
        samples = samples.astype(samples.dtype.newbyteorder(byte_order))
        planes = np.moveaxis(samples, 2, 0) if tags.get(284) == 2 else [samples]
        strips = [zlib.compress(plane.tobytes()) for plane in planes]
        sizes = list(map(len, strips))
        fields = {256: width, 257: height, 258: 8 * samples.itemsize, 259: 8, 277: band_count}
        fields |= {273: len(content) + np.cumsum([0, *sizes[:-1]]), 279: sizes}
        fields |= {339: " uif".index(samples.dtype.kind)} | tags
        content += b"".join(strips)
        entries = b""
        for tag, value in sorted(fields.items()):
            values = np.array(value, f"{byte_order}u4", ndmin=1)
            inline_value = values[0] if len(values) == 1 else len(content)
            entries += struct.pack(f"{byte_order}HHII", tag, 4, len(values), inline_value)
            content += values.tobytes()
        struct.pack_into(f"{byte_order}I", content, link_position, len(content))
        content += struct.pack(f"{byte_order}H", len(fields)) + entries + bytes(4)
        link_position = len(content) - 4
    return bytes(content)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f4"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("band_count", "tags"),
    [
        (1, {262: 1}),
        (2, {262: 1, 338: 2}),
        (3, {262: 1}),
        (3, {262: 1, 284: 2}),
        (3, {262: 2, 284: 2}),
        (4, {262: 1}),
        (4, {262: 2, 284: 2, 338: 0}),
        (4, {262: 2, 338: 1}),
        (5, {262: 1}),
    ],
    ids=str,
)
def test_tiff_layout_gives_stored_samples(dtype, byte_order, band_count, tags):
    samples = np.arange(6 * 8 * band_count).reshape(6, 8, band_count).astype(dtype)
    actual = decode_image(encode_tiff((samples, tags), byte_order=byte_order), "The image")
    if band_count < 3:
        np.testing.assert_array_equal(np.atleast_3d(actual)[..., 0], samples[..., 0])
    else:
        np.testing.assert_array_equal(actual, samples[..., 2::-1])


def test_tiff_with_five_bands_and_predictor_is_decoded():
    samples = np.random.default_rng(0).integers(2**16, size=(6, 8, 5), dtype=np.uint16)
    actual = decode_image(encode_tiff((samples, {262: 1, 317: 2})), "The image")
    np.testing.assert_array_equal(actual, samples[..., 2::-1])


def test_16_bit_min_is_white_tiff_is_inverted():
    content = encode_tiff((np.full((2, 2, 1), 535, np.uint16), {262: 0}))
    assert decode_image(content, "The image")[0, 0] == 65000


def test_uint32_tiff_is_not_read_as_signed():
    content = encode_tiff((np.full((2, 2, 1), 2**31, np.uint32), {262: 1}))
    assert decode_image(content, "The image")[0, 0] == 2**31


@pytest.mark.parametrize(("dtype", "white"), [("u1", 255), ("f4", 1)])
def test_geotiff_mask_and_overview_are_not_pages(dtype, white):
    page = np.full((8, 8, 3), white, dtype)
    mask = np.zeros((8, 1, 1), np.uint8), {254: 4, 256: 8, 258: 1, 262: 4}
    overview = page[::2, ::2], {254: 1, 262: 2}
    Path("a.tif").write_bytes(encode_tiff((page, {262: 2}), mask, overview, (0 * page, {262: 2})))
    assert count_pages(Path("a.tif")) == 2
    assert [pixels.mean() for pixels in read_pages(Path("a.tif"))] == [255, 0]


def test_truncated_float_tiff_reports_missing_page():
    page = np.ones((8, 8, 3), np.float32), {262: 2}
    Path("a.tif").write_bytes(encode_tiff(page, page)[: len(encode_tiff(page))])
    with pytest.raises(EdgesegError, match="page 2 is damaged"):
        list(read_pages(Path("a.tif")))


def test_auto_range_ignores_outliers_and_nan():
    kelvin = np.tile(np.linspace(280, 310, 256, dtype=np.float32), (100, 1))
    kelvin[0, :3] = 0, 5000, np.nan
    with pytest.raises(EdgesegError, match="float32 values from 280 to 310"):
        convert_to_uint8(kelvin, None, "The frame")
    actual = convert_to_uint8(kelvin, "auto", "The frame")
    assert actual[0, :3].tolist() == [0, 255, 0]
    assert actual[1].tolist() == list(range(256))


def test_input_range_leaves_uint8_unchanged(image):
    assert convert_to_uint8(image, (7000, 9000), "The frame") is image


@pytest.mark.parametrize("value", ["", "1023", "5:5", "9:1", "0:inf", "nan:1", "1:2:3", (1,), 7])
def test_invalid_input_range_is_rejected(value):
    with pytest.raises(EdgesegError, match="input_range must be"):
        parse_input_range(value)


@pytest.mark.parametrize(
    "names",
    [
        ["1700000000.05", "1700000000.1", "1700000000.15", "1700000000.2"],
        ["left1700000000.15", "left1700000000.2"],
        ["t_0.25", "t_0.5", "t_2.0", "t_10.0"],
        ["clip1.2", "clip1.10", "clip2.1"],
        ["2024.5.9", "2024.5.10", "2024.10.1"],
        ["frame2", "frame10"],
    ],
)
def test_images_are_listed_in_chronological_order(names):
    for name in names:
        Path(f"{name}.jpg").touch()
    assert [path.stem for path in list_images(Path())] == names


@pytest.mark.slow
def test_valid_images_print_no_library_warning(image):
    to_pillow(image).save("geo.tif", tiffinfo=GEOTIFF_TAGS, compression="tiff_lzw")
    PIL.Image.new("1", (9600, 9500)).save("large.png")
    # A 16-bit colour TIFF, whose last tag is given an unknown number.
    content = bytearray(cv2.imencode(".tif", image.astype(np.uint16) * 257)[1])
    (offset,) = struct.unpack_from("<I", content, 4)
    (tag_count,) = struct.unpack_from("<H", content, offset)
    struct.pack_into("<H", content, offset + 2 + 12 * (tag_count - 1), 33550)
    Path("deep.tif").write_bytes(content)
    # libpng warns of a colour profile that is too short.
    png, chunk = cv2.imencode(".png", image)[1].tobytes(), b"iCCPx\0\0" + zlib.compress(b"x")
    chunk = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("profile.png").write_bytes(png[:33] + chunk + png[33:])
    program = (
        "from pathlib import Path; from edgeseg.imaging.image_files import list_images, read_image;"
        "print([len(read_image(path)) for path in list_images(Path())])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ("[240, 240, 9500, 240]\n", "")
