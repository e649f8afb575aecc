"""The pages of a TIFF, and the layouts that Pillow and OpenCV decode wrongly without an error.

Both mix up planar high-bit-depth bands, and return one grey band of a multi-band image. OpenCV is
right for one band, and for interleaved RGB, so each page is described to it as one of those: a new
image file directory (IFD) is appended that points to the same compressed data.
"""

import itertools
import struct
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import ImageFileDirectory_v2 as Tags

OVERVIEW_OR_MASK = 0b101  # bits of NewSubfileType
MIN_IS_WHITE, MIN_IS_BLACK, RGB = 0, 1, 2  # values of PhotometricInterpretation
UNSIGNED, SIGNED, FLOAT = 1, 2, 3  # values of SampleFormat
ASSOCIATED_ALPHA = 1  # a value of ExtraSamples
DTYPE_KINDS = {SIGNED: "i", FLOAT: "f"}
NO_PREDICTOR, HORIZONTAL_PREDICTOR = 1, 2
PLANAR, CLASSIC_TIFF_VERSION, BIG_TIFF_VERSION, LONG_TYPE = 2, 42, 43, 4
DATA_TAGS = ((Tag.StripOffsets, Tag.StripByteCounts), (Tag.TileOffsets, Tag.TileByteCounts))
COPIED_TAGS = (
    *(Tag.ImageWidth, Tag.ImageLength, Tag.TileWidth, Tag.TileLength, Tag.RowsPerStrip),
    *(Tag.Compression, Tag.Predictor, Tag.FillOrder, Tag.PhotometricInterpretation),
    *itertools.chain(*DATA_TAGS),
)

Fields = dict[int, tuple[int, ...]]


def read_page_tags(file: BinaryIO) -> Iterator[tuple[int, Tags]]:
    """Yield the IFD index and the tags of each page. Overviews and masks are not pages."""
    file.seek(0)
    header = file.read(16)
    # Pillow detects BigTIFF only in a little-endian header, so the byte order is passed apart.
    signature = b"II+\0" + header[4:] if BIG_TIFF_VERSION in header[2:4] else header[:8]
    position, visited_positions = Tags(signature, header[:2]).next, {0}
    for index in itertools.count():
        visited_positions.add(position)
        tags = Tags(signature, header[:2])
        file.seek(position)
        tags.load(file)
        if Tag.ImageWidth not in tags or Tag.ImageLength not in tags:
            raise ValueError(f"page {index + 1} is damaged")
        if not (index and tags.get(Tag.NewSubfileType, 0) & OVERVIEW_OR_MASK):
            yield index, tags
        if (position := tags.next) in visited_positions:
            return


def is_supported_by_pillow(tags: Tags) -> bool:
    """Return whether Pillow returns the stored samples of the page with these `tags`."""
    bits, sample_format = _get_sample_type(tags)
    band_count, photometric = _get_band_count(tags), tags.get(Tag.PhotometricInterpretation)
    if bits <= 8:
        if photometric in (MIN_IS_WHITE, MIN_IS_BLACK):
            return band_count <= 2 and sample_format != SIGNED
        # Pillow 11 fails on a fourth plane that is not alpha. Only Pillow reads JPEG's tables.
        # It also divides by a band that is tagged as associated alpha, which may be infrared.
        is_associated = tags.get(Tag.ExtraSamples) == (ASSOCIATED_ALPHA,)
        max_band_count = 3 if tags.get(Tag.PlanarConfiguration) == PLANAR or is_associated else 4
        return photometric != RGB or band_count <= max_band_count or Tag.JPEGTables in tags
    if band_count > 1 or photometric == MIN_IS_WHITE:
        return False
    if sample_format == UNSIGNED:
        return bits <= 16
    # Pillow swaps the bytes of compressed big-endian samples of these types twice.
    return tags.prefix == b"II" and (bits == 32 or (bits, sample_format) == (16, SIGNED))


def decode_bands(
    content: bytearray, tags: Tags, decode: Callable[[bytearray], NDArray[Any]]
) -> NDArray[Any]:
    """Return a page's first three bands as BGR, or its first band if it has fewer, as stored.

    Args:
        content: the whole file. Its header is overwritten.
        tags: the page's tags.
        decode: OpenCV's decoder, with IMREAD_UNCHANGED.
    """
    band_count, (bits, sample_format) = _get_band_count(tags), _get_sample_type(tags)
    fields: Fields = {tag: _get_values(tags, tag) for tag in COPIED_TAGS if tag in tags}
    for offset_tag, size_tag in DATA_TAGS:
        blocks = zip(fields.get(offset_tag, ()), fields.get(size_tag, ()), strict=False)
        if any(offset + size > len(content) for offset, size in blocks):
            raise ValueError("its pixel data is truncated")
    # OpenCV 4 has no uint32 or float16, so the result is viewed as the stored type.
    integer_format = SIGNED if bits == 32 else UNSIGNED
    fields[Tag.SampleFormat] = (FLOAT if sample_format == FLOAT and bits > 16 else integer_format,)
    fields[Tag.BitsPerSample] = (bits,)

    def decode_fields(changes: Fields) -> NDArray[Any]:
        file_size = len(content)
        _append_directory(content, fields | changes, "<" if tags.prefix == b"II" else ">")
        pixels = decode(content)
        del content[file_size:]
        return pixels.view(f"{DTYPE_KINDS.get(sample_format, 'u')}{pixels.itemsize}")

    photometric = tags.get(Tag.PhotometricInterpretation, MIN_IS_BLACK)
    if photometric not in (MIN_IS_WHITE, MIN_IS_BLACK, RGB):
        raise ValueError(f"{bits}-bit PhotometricInterpretation {photometric} is unsupported")
    fields[Tag.PhotometricInterpretation] = (MIN_IS_BLACK,)
    band_indices = [2, 1, 0] if band_count >= 3 else [0]
    if band_count == 1 or tags.get(Tag.PlanarConfiguration) == PLANAR:
        planes = (_select_plane(fields, index, band_count) for index in band_indices)
        pixels = np.dstack([decode_fields(plane) for plane in planes])
    elif band_count in (3, 4):
        pixels = decode_fields(
            {Tag.PhotometricInterpretation: (RGB,), Tag.SamplesPerPixel: (band_count,)}
        )[..., :3]
    else:  # Each sample is decoded as a pixel.
        width_tags = fields.keys() & {Tag.ImageWidth, Tag.TileWidth}
        widths = {tag: (fields[tag][0] * band_count,) for tag in width_tags}
        rows = decode_fields(widths | {Tag.Predictor: (NO_PREDICTOR,)})
        pixels = rows.reshape(len(rows), -1, band_count)[..., band_indices]
        _reverse_predictor(pixels, tags)
    if photometric == MIN_IS_WHITE:
        pixels = 1 - pixels if sample_format == FLOAT else ~pixels
    return pixels if band_count >= 3 else pixels[..., 0]


def _get_values(tags: Tags, tag: int) -> tuple[int, ...]:
    value = tags.get(tag, 1)  # It is the default of each tag that is read without a check.
    return tuple(map(int, value)) if isinstance(value, tuple) else (int(value),)


def _get_sample_type(tags: Tags) -> tuple[int, int]:
    return max(_get_values(tags, Tag.BitsPerSample)), _get_values(tags, Tag.SampleFormat)[0]


def _get_band_count(tags: Tags) -> int:
    return max(1, *_get_values(tags, Tag.SamplesPerPixel))


def _select_plane(fields: Fields, index: int, plane_count: int) -> Fields:
    """Return the offsets and byte counts of the strips or tiles of one plane."""
    plane = {}
    for tag in fields.keys() & itertools.chain(*DATA_TAGS):
        block_count = len(fields[tag]) // plane_count
        plane[tag] = fields[tag][index * block_count : (index + 1) * block_count]
    return plane


def _reverse_predictor(pixels: NDArray[Any], tags: Tags) -> None:
    """Convert differences between columns to values, in place. Each tile starts again."""
    if (predictor := tags.get(Tag.Predictor, NO_PREDICTOR)) == NO_PREDICTOR:
        return
    if predictor != HORIZONTAL_PREDICTOR:
        raise ValueError(f"Predictor {predictor} needs 1, 3 or 4 bands, or planar ones")
    integers, width = pixels.view(f"u{pixels.itemsize}"), pixels.shape[1]
    tile_width = tags.get(Tag.TileWidth, width)
    for left in range(0, width, tile_width):
        columns = integers[:, left : left + tile_width]
        columns[:] = columns.cumsum(axis=1, dtype=integers.dtype)


def _append_directory(content: bytearray, fields: Fields, byte_order: str) -> None:
    """Append an IFD of LONG `fields`, and make it the only one of a classic TIFF."""
    content += bytes(len(content) % 2)
    entries = []
    for tag, values in sorted(fields.items()):
        value_or_offset = values[0] if len(values) == 1 else len(content)
        entries.append(
            struct.pack(f"{byte_order}HHII", tag, LONG_TYPE, len(values), value_or_offset)
        )
        content += struct.pack(f"{byte_order}{len(values)}I", *values)
    content[2:8] = struct.pack(f"{byte_order}HI", CLASSIC_TIFF_VERSION, len(content))
    content += struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4)
