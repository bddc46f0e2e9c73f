"""Slides that only OpenSlide reads: MIRAX, Hamamatsu VMS and VMU, and TIFFs whose tiles overlap."""

import io
import itertools
import struct

import numpy as np
import tifffile
from PIL import Image

from tests.support.slide_files import SECRET, label, shrink
from tests.support.slide_files.tiffs import JPEG, TILE, pad, tiles_of


def jpeg(rgb, **options):
    buffer = io.BytesIO()
    Image.fromarray(rgb).save(buffer, "JPEG", quality=95, subsampling=0, **options)
    return buffer.getvalue()


def _ini(sections):
    groups = (
        f"[{name}]\r\n" + "".join(f"{k}={v}\r\n" for k, v in keys.items()) for name, keys in sections.items()
    )
    return "".join(groups).encode()


def write_mirax(path, rgb, levels=3, unscanned=(), kind="BRIGHTFIELD", mpp=0.5):
    """`rgb` is a whole number of tiles. `unscanned` are tiles of level 0. The last file is the label."""
    across, down = rgb.shape[1] // TILE, rgb.shape[0] // TILE
    folder = path.with_suffix("")
    folder.mkdir(parents=True)
    path.write_bytes(jpeg(label()))
    pages = []
    for level in range(levels):
        places = itertools.product(range(0, down, 2**level), range(0, across, 2**level))
        data, records = b"", []
        for (row, column), tile in zip(places, tiles_of(shrink(rgb, 2**level)), strict=True):
            if level or row * across + column not in unscanned:
                stream = jpeg(tile)
                records.append((row * across + column, len(data), len(stream), level))
                data += stream
        (folder / f"Data{level:04}.dat").write_bytes(data)
        pages.append(records)
    size = (folder / f"Data{levels:04}.dat").write_bytes(jpeg(label()))
    (folder / "Index.dat").write_bytes(_mirax_index([*pages, [(0, 0, 0, size, levels)]]))
    scale = {"OVERLAP_X": 0, "OVERLAP_Y": 0, "DIGITIZER_WIDTH": TILE, "DIGITIZER_HEIGHT": TILE}
    sections = {
        "GENERAL": {
            "SLIDE_VERSION": 1.9,
            "SLIDE_NAME": SECRET,
            "SLIDE_ID": "0" * 32,
            "SLIDE_TYPE": f"SLIDE_TYPE_{kind}",
            "IMAGENUMBER_X": across,
            "IMAGENUMBER_Y": down,
            "OBJECTIVE_MAGNIFICATION": 20,
        },
        "HIERARCHICAL": {
            "INDEXFILE": "Index.dat",
            "HIER_COUNT": 1,
            "HIER_0_NAME": "Slide zoom level",
            "HIER_0_COUNT": levels,
            **{f"HIER_0_VAL_{level}_SECTION": f"LEVEL_{level}" for level in range(levels)},
            "NONHIER_COUNT": 1,
            "NONHIER_0_NAME": "Scan data layer",
            "NONHIER_0_COUNT": 1,
            "NONHIER_0_VAL_0": "ScanDataLayer_SlideBarcode",
            "NONHIER_0_VAL_0_SECTION": "BARCODE",
        },
        "BARCODE": {"BARCODE_IMAGE_TYPE": "JPEG"},
        "DATAFILE": {"FILE_COUNT": levels + 1, **{f"FILE_{n}": f"Data{n:04}.dat" for n in range(levels + 1)}},
    }
    for level in range(levels):
        sections[f"LEVEL_{level}"] = scale | {
            "IMAGE_CONCAT_FACTOR": min(level, 1),
            "MICROMETER_PER_PIXEL_X": mpp * 2**level,
            "MICROMETER_PER_PIXEL_Y": mpp * 2**level,
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
            "IMAGE_FORMAT": "JPEG",
        }
    (folder / "Slidedat.ini").write_bytes(b"\xef\xbb\xbf" + _ini(sections))
    return path


def _mirax_index(pages):
    """A table of the levels' pages, which runs on into that of the label's. An empty page leads to each."""
    table = 45
    start, pointers, body = table + 4 * len(pages), [], b""
    for records in pages:
        pointers.append(start + len(body))
        numbers = [0, pointers[-1] + 8, len(records), 0, *itertools.chain(*records)]
        body += struct.pack(f"<{len(numbers)}i", *numbers)
    roots = table, table + 4 * (len(pages) - 1)
    return b"01.02" + b"0" * 32 + struct.pack(f"<{2 + len(pages)}i", *roots, *pointers) + body


def write_vms(path, rgb, stem=None):
    """Two JPEGs side by side, a map and a macro image. `stem` starts their names."""
    stem = stem or path.stem
    left, right = np.hsplit(rgb, 2)
    pictures = {
        "ImageFile": (f"{stem}.jpg", left),
        "ImageFile(1,0)": (f"{stem}(1,0).jpg", right),
        "MapFile": (f"{stem}_map2.jpg", shrink(rgb, 8)),
        "MacroImage": (f"{stem}_macro.jpg", label()),
    }
    for name, pixels in pictures.values():
        (path.parent / name).write_bytes(jpeg(pixels, restart_marker_rows=1))
    keys = {"NoLayers": 1, "NoJpegColumns": 2, "NoJpegRows": 1, "OptimisationFile": "lost.opt"} | {
        key: name for key, (name, _) in pictures.items()
    }
    path.write_bytes(_ini({"Virtual Microscope Specimen": keys | _physical_size(rgb)}))
    return path


def write_vmu(path, rgb):
    """Uncompressed samples of 12 bits, in columns."""
    for name, pixels in (("scan.ngr", rgb), ("map.ngr", shrink(rgb, 4))):
        height, width, _ = pixels.shape
        header = struct.pack("<2s2x3i8xi", b"GN", width, height, width // 2, 28)
        (path.parent / name).write_bytes(
            header + (np.stack(np.hsplit(pixels, 2)).astype("<u2") << 4).tobytes()
        )
    keys = {
        "NoLayers": 1,
        "ImageFile": "scan.ngr",
        "MapFile": "map.ngr",
        "BitsPerPixel": 36,
        "PixelOrder": "RGB",
    }
    path.write_bytes(_ini({"Uncompressed Virtual Microscope Specimen": keys | _physical_size(rgb)}))
    return path


def _physical_size(rgb):
    return {"PhysicalWidth": rgb.shape[1] * 500, "PhysicalHeight": rgb.shape[0] * 500, "Reference": SECRET}


def _overlapped(rgb, overlap):
    """The tiles that a camera would take of `rgb`, laid edge to edge."""
    rows, columns = (
        (np.arange(0, side - overlap, TILE - overlap)[:, None] + np.arange(TILE)).ravel()
        for side in rgb.shape[:2]
    )
    return rgb[np.ix_(rows, columns)]


def write_trestle(path, rgb, overlap):
    """The sides of `rgb` are `overlap` more than a multiple of TILE - `overlap`."""
    text = f"Objective Power=10;OverlapsXY= {overlap} {overlap} {overlap // 2} {overlap // 2}"
    with tifffile.TiffWriter(path) as tiff:
        stored = _overlapped(rgb, overlap)
        tiff.write(stored, description=text, software="MedScan v3.4", resolution=(0.5, 0.5), **JPEG)
        tiff.write(shrink(stored, 2), **JPEG | {"tile": (TILE // 2, TILE // 2)})
    path.with_suffix(".Full").write_bytes(jpeg(label()))
    return path


def write_ventana(path, rgb, overlap):
    """`rgb` is as for `write_trestle`. Tiles are numbered from the bottom left, to and fro."""
    stored = _overlapped(rgb, overlap)
    down, across = stored.shape[0] // TILE, stored.shape[1] // TILE
    numbers = np.arange(1, down * across + 1).reshape(down, across)
    numbers[1::2] = numbers[1::2, ::-1].copy()
    joints = "".join(
        f'<TileJointInfo FlagJoined="1" Confidence="99" Direction="{direction}" '
        f'Tile1="{one}" Tile2="{other}" OverlapX="{x}" OverlapY="{y}"/>'
        for direction, ones, others, x, y in (
            ("RIGHT", numbers[:, :-1], numbers[:, 1:], overlap, 0),
            ("UP", numbers[:-1], numbers[1:], 0, overlap),
        )
        for one, other in zip(ones.flat, others.flat, strict=True)
    )
    stitching = (
        f'<EncodeInfo Ver="2"><SlideStitchInfo><ImageInfo AOIScanned="1" Width="{TILE}" Height="{TILE}" '
        f'NumRows="{down}" NumCols="{across}" Pos-X="0" Pos-Y="0">{joints}</ImageInfo></SlideStitchInfo>'
        '<AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin></EncodeInfo>'
    )

    def xmp(text):
        return [(700, "B", len(text), text.encode(), True)]

    scan = '<Metadata><iScan Magnification="40" ScanRes="0.25"/></Metadata>'
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(label(), description="Label Image", extratags=xmp(scan), **JPEG)
        tiff.write(stored, description="level=0 mag=40 quality=95", extratags=xmp(stitching), **JPEG)
        tiff.write(pad(shrink(stored, 2)), description="level=1 mag=20 quality=95", **JPEG)
    return path
