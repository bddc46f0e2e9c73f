"""Hamamatsu NDPI: classic TIFF with 64-bit offsets, where a level is one JPEG with restart markers."""

import io
import re
import struct

from PIL import Image

from tests.support.slide_files import SECRET, label, shrink

_KINDS = {"s": 2, "H": 3, "I": 4, "rational": 5, "i": 9, "f": 11}


def write_ndpi(path, planes, start=16, blocks=16, overstated=0, offset=None, stretch=1):
    """`planes` is {focus offset: rgb}. `start` is where the data begin: past 4 GiB it makes a sparse file.

    The tags say that each level is `overstated` pixels wider and higher than its JPEG. `offset` is the
    nanometres from the centre of the glass, and `stretch` the ratio of the vertical resolution to the other.
    """
    with path.open("wb") as file:
        file.write(b"II*\0")
        link = 4
        file.seek(start)
        for focus, rgb in planes.items():
            link = _write_image(file, link, rgb, 40.0, focus, blocks, overstated, offset, stretch)
            link = _write_image(file, link, shrink(rgb, 2), 20.0, focus, blocks // 2, overstated)
            link = _write_image(file, link, shrink(rgb, 8), 5.0, focus, 0, overstated)
        _write_image(file, link, label(), -1.0, 0, 0)
    return path


def _write_image(file, link, rgb, magnification, focus, blocks, overstated=0, from_centre=None, stretch=1):
    """Append an image and its directory, point `link` at that, and return the place of the next link."""
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=95, subsampling=0, restart_marker_blocks=blocks)
    stream, offset = buffer.getvalue(), file.tell()
    file.write(stream)
    per_cm = int(1000 * abs(magnification))
    tags = {
        256: ("I", [rgb.shape[1] + overstated]),
        257: ("I", [rgb.shape[0] + overstated]),
        258: ("H", [8, 8, 8]),
        259: ("H", [7]),
        262: ("H", [6]),
        271: ("s", b"Hamamatsu\0"),
        273: ("I", [offset]),
        277: ("H", [3]),
        278: ("I", [rgb.shape[0] + overstated]),
        279: ("I", [len(stream)]),
        282: ("rational", [per_cm, 1]),
        283: ("rational", [round(per_cm * stretch), 1]),
        296: ("H", [3]),
        305: ("s", b"NDP.scan\0"),
        65420: ("I", [1]),
        65421: ("f", [magnification]),
        65424: ("i", [focus]),
        65427: ("s", SECRET.encode() + b"\0"),
    }
    if from_centre:
        tags |= {65422: ("i", from_centre[:1]), 65423: ("i", from_centre[1:])}
    if blocks:
        scan = stream.index(b"\xff\xda") + 14
        restarts = [scan + found.end() for found in re.finditer(rb"\xff[\xd0-\xd7]", stream[scan:])]
        tags[65426] = ("I", [scan, *restarts])
    entries, high_bytes = b"", b""
    for code, (kind, values) in sorted(tags.items()):
        field = _field(file, kind, values)
        entries += (
            struct.pack("<HHI", code, _KINDS[kind], 1 if kind == "rational" else len(values)) + field[:4]
        )
        high_bytes += field[4:]
    directory = file.tell()
    file.write(struct.pack("<H", len(tags)) + entries + bytes(8) + high_bytes)
    end = file.tell()
    file.seek(link)
    file.write(struct.pack("<Q", directory))
    file.seek(end)
    return directory + 2 + len(entries)


def _field(file, kind, values):
    """The eight bytes of a tag: its value, or the offset at which this writes it."""
    if kind == "I" and len(values) == 1:
        return struct.pack("<Q", *values)
    content = (
        values if kind == "s" else struct.pack(f"<{len(values)}{kind.replace('rational', 'I')}", *values)
    )
    if len(content) <= 4:
        return content.ljust(8, b"\0")
    offset = file.tell()
    file.write(content)
    return struct.pack("<Q", offset)
