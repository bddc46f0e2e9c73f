"""Zeiss CZI, as Zeiss's own library writes it."""

import re
import struct
import uuid

import numpy as np
from pylibCZIrw import czi

from tests.support.slide_files import SECRET

_MASK_CHUNK = uuid.UUID("cbe3ea67-5bfc-492b-a16a-ece378031448").bytes_le
_MASK_SCHEMA = (
    b"<METADATA><AttachmentSchema><DataFormat>CHUNKCONTAINER</DataFormat></AttachmentSchema></METADATA>"
)


def write_czi(path, blocks, mpp=0.5, compression="zstd0:ExplicitLevel=1"):
    """`blocks` is [(rgb, x, y, options of the library's `write`)]."""
    with czi.create_czi(str(path), exist_ok=True, compression_options=compression) as file:
        for rgb, x, y, options in blocks:
            file.write(rgb[..., ::-1].copy(), location=(x, y), **options)
        file.write_metadata(document_name=SECRET, scale_x=mpp * 1e-6, scale_y=mpp * 1e-6)
    return path


def as_reduction(path, stored, covered):
    """The library writes no pyramid, so stretch each block of the `stored` size over the `covered` one."""

    def entries(sizes):
        """Of X and Y in a block's directory entry: start, size, a coordinate and the stored size."""
        return [struct.pack("<ifi", size, 0, kept) for size, kept in zip(sizes, stored, strict=True)]

    width, height = map(re.escape, entries(stored))
    new_width, new_height = entries(covered)
    pattern = re.compile(width + rb"(Y\0\0\0....)" + height, re.DOTALL)
    content, count = pattern.subn(lambda found: new_width + found[1] + new_height, path.read_bytes())
    assert count
    path.write_bytes(content)
    return path


def with_valid_pixels(path, masks):
    """The library writes no masks of valid pixels, so append a copy of each block with one, and list that.

    `masks` has a boolean array, or None, for each block in the order of writing.
    """
    content = path.read_bytes()
    starts = [found.start() for found in re.finditer(b"ZISRAWSUBBLOCK", content)]
    for start, mask in zip(starts, masks, strict=True):
        if mask is None:
            continue
        bits = np.packbits(mask, axis=1)
        bitmap = struct.pack("<4I", *mask.shape[::-1], 0, bits.shape[1]) + bits.tobytes()
        attachment = _MASK_CHUNK + struct.pack("<I", len(bitmap)) + bitmap
        # A block has a header of 32 bytes, three sizes and its directory entry in 256, and then its parts.
        metadata_size, _, pixels_size = struct.unpack_from("<iiq", content, start + 32)
        entry, pixels = (
            content[start + 48 : start + 288],
            content[start + 288 + metadata_size :][:pixels_size],
        )
        sizes = struct.pack("<iiq", len(_MASK_SCHEMA), len(attachment), pixels_size)
        body = sizes + entry + _MASK_SCHEMA + pixels + attachment
        block = struct.pack("<16sqq", b"ZISRAWSUBBLOCK", len(body), len(body)) + body
        old, new = (entry[:6] + struct.pack("<q", position) for position in (start, len(content)))
        assert old in content
        content = (content + block).replace(old, new)
    path.write_bytes(content)
    return path
