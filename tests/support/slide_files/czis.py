"""Zeiss CZI, as Zeiss's own library writes it."""

import re
import struct

from pylibCZIrw import czi

from tests.support.slide_files import SECRET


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
