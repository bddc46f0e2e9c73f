"""TIFF slides after each vendor's conventions, and ways to damage them."""

import struct

import imagecodecs
import numpy as np
import tifffile

from tests.support.slide_files import SECRET, label, shrink

TILE = 128
JPEG = {
    "tile": (TILE, TILE),
    "compression": "jpeg",
    "compressionargs": {"level": 95},
    "subsampling": (1, 1),
    "metadata": None,
}
LOSSLESS = {"tile": (TILE, TILE), "compression": "zlib", "metadata": None}


def tiles_of(rgb, size=TILE):
    """Row by row, padded with black as scanners pad them."""
    padded = pad(rgb, size)
    for y in range(0, padded.shape[0], size):
        for x in range(0, padded.shape[1], size):
            yield np.ascontiguousarray(padded[y : y + size, x : x + size])


def pad(rgb, size=TILE):
    return np.pad(rgb, ((0, -rgb.shape[0] % size), (0, -rgb.shape[1] % size), (0, 0)))


def write_pyramid(path, rgb, factors=(2, 4), bigtiff=False, **options):
    with tifffile.TiffWriter(path, bigtiff=bigtiff) as tiff:
        tiff.write(rgb, **JPEG | options)
        for factor in factors:
            tiff.write(shrink(rgb, factor), subfiletype=1, **JPEG | options)
    return path


def write_svs(path, rgb, compression=7, mpp="0.2520", **options):
    """`compression` is 7 (JPEG of RGB), 33003 (JPEG 2000 of YCbCr) or 33005 (JPEG 2000 of RGB)."""

    def encode(tile):
        if compression == 7:  # as Aperio's, with no marker that says RGB, and components numbered from 0
            stream = imagecodecs.jpeg8_encode(tile, 95, colorspace="rgb", outcolorspace="rgb")
            stream = stream[:2] + stream[18:]
            return stream.replace(b"R\x11\0G\x11\0B\x11\0", b"\0\x11\0\1\x11\0\2\x11\0").replace(
                b"\3R\0G\0B\0", b"\3\0\0\1\0\2\0"
            )
        samples = to_ycbcr(tile) if compression == 33003 else tile
        return imagecodecs.jpeg2k_encode(samples, codecformat="j2k", reversible=True, mct=False)

    def write_level(image, description, **more):
        tiff.write(
            map(encode, tiles_of(image)),
            shape=image.shape,
            dtype=np.uint8,
            tile=(TILE, TILE),
            compression=compression,
            compressionargs={"outcolorspace": "rgb"} if compression == 7 else None,
            photometric="rgb",
            description=description,
            metadata=None,
            **more,
        )

    header = "Aperio Image Library v12.0.15\r\n"
    with tifffile.TiffWriter(path) as tiff:
        scale = f"|MPP = {mpp}" if mpp else ""
        write_level(
            rgb, f"{header}(128x128)|AppMag = 40|Patient = {SECRET} Müller{scale}".encode(), **options
        )
        tiff.write(shrink(rgb, 3), description=f"{header}thumbnail", metadata=None)
        write_level(shrink(rgb, 4), header)
        tiff.write(label(), description=f"{header}label 96x64", subfiletype=1, metadata=None)
        tiff.write(label(200, 64), description=f"{header}macro 200x64", subfiletype=9, metadata=None)
    return path


def to_ycbcr(rgb):
    weights = [[0.299, -0.168736, 0.5], [0.587, -0.331264, -0.418688], [0.114, 0.5, -0.081312]]
    return np.rint(rgb @ np.array(weights) + [0, 128, 128]).clip(0, 255).astype(np.uint8)


def write_philips(path, rgb, factors=(1, 2, 4, 8)):
    """`rgb` is a whole number of tiles, and every level is padded to one."""

    def spacing(mm):
        return (
            '<Attribute Name="DICOM_PIXEL_SPACING" Group="0x0028" Element="0x0030" PMSVR="IDoubleArray">'
            f"&quot;{mm}&quot; &quot;{mm}&quot;</Attribute>"
        )

    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(0.00025 * factor)}</DataObject>'
        for factor in factors
    )
    xml = (
        '<?xml version="1.0" encoding="UTF-8" ?><DataObject ObjectType="DPUfsImport">'
        '<Attribute Name="DICOM_MANUFACTURER" PMSVR="IString">PHILIPS</Attribute>'
        f'<Attribute Name="PIM_DP_UFS_BARCODE" PMSVR="IString">{SECRET}</Attribute>'
        '<Attribute Name="PIM_DP_SCANNED_IMAGES" PMSVR="IDataObjectArray"><Array>'
        '<DataObject ObjectType="DPScannedImage">'
        f'<Attribute Name="PIM_DP_IMAGE_TYPE" PMSVR="IString">MACROIMAGE</Attribute>{spacing(0.03)}'
        '</DataObject><DataObject ObjectType="DPScannedImage">'
        f'<Attribute Name="PIM_DP_IMAGE_TYPE" PMSVR="IString">WSI</Attribute>{spacing(0.000243)}'
        '<Attribute Name="PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE" PMSVR="IDataObjectArray">'
        f"<Array>{levels}</Array></Attribute></DataObject></Array></Attribute></DataObject>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        tiff.write(rgb, description=xml, software="Philips DP v1.0", **JPEG)
        for number, factor in enumerate(factors[1:], 1):
            tiff.write(pad(shrink(rgb, factor)), description=f"level={number}", subfiletype=1, **JPEG)
        tiff.write(label(), description="Label", subfiletype=1, compression="jpeg", metadata=None)
    return path


def write_scn(path, regions, canvas=(2048, 1536), illumination="brightfield"):
    """`regions` is [(rgb, x, y)], in pixels of 500 nm or of a fourth item. A tiled macro comes first."""
    images, pages = [], []
    for rgb, x, y, nm in [
        (label(canvas[0] // 8, canvas[1] // 8), 0, 0, 4000),
        *((*r, 500)[:4] for r in regions),
    ]:
        height, width, _ = rgb.shape
        dimensions = ""
        for number, level in enumerate((rgb, shrink(rgb, 4))):
            size = f'sizeX="{level.shape[1]}" sizeY="{level.shape[0]}"'
            dimensions += f'<dimension {size} r="{number}" ifd="{len(pages)}"/>'
            pages.append(level)
        images.append(
            f'<image name="{SECRET}"><creationDate>2020-01-01</creationDate>'
            '<device model="SCN400" version="1"/>'
            f'<pixels sizeX="{width}" sizeY="{height}">{dimensions}</pixels>'
            f'<view sizeX="{width * nm}" sizeY="{height * nm}" offsetX="{x * nm}" offsetY="{y * nm}"/>'
            "<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>"
            "<illuminationSettings><numericalAperture>0.4</numericalAperture>"
            f"<illuminationSource>{illumination}</illuminationSource>"
            "</illuminationSettings></scanSettings></image>"
        )
    xml = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="{canvas[0] * 500}" sizeY="{canvas[1] * 500}">'
        f"{''.join(images)}</collection></scn>"
    )
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for number, page in enumerate(pages):
            tiff.write(page, description=None if number else xml, **JPEG)
    return path


def write_argos(path, planes):
    """Each focal plane is a pyramid. A thumbnail and the macro follow, in strips."""
    xml = f"<Argos.Scan.Metadata><MinZ>0</MinZ><MaxZ>{len(planes) - 1}</MaxZ></Argos.Scan.Metadata>"
    tags = {
        "extratags": [(65000, "s", 0, xml, True)],
        "resolution": (2e4, 2e4),
        "resolutionunit": "centimeter",
    }
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for rgb in planes:
            for factor in (1, 2):
                tiff.write(shrink(rgb, factor), **JPEG, **tags)
        tiff.write(label(rgb.shape[1] // 4, rgb.shape[0] // 4), compression="jpeg", metadata=None)
        tiff.write(label(), compression="jpeg", metadata=None)
    return path


def set_tags(path, page=0, **values):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in values.items():
            tiff.pages[page].tags[name].overwrite(value, dtype=4 if isinstance(value, int) else None)


def tile_table(path, page=0):
    """(offsets, sizes)."""
    with tifffile.TiffFile(path) as tiff:
        return list(tiff.pages[page].dataoffsets), list(tiff.pages[page].databytecounts)


def drop_tile(path, index, page=0):
    offsets, sizes = tile_table(path, page)
    offsets[index] = sizes[index] = 0
    set_tags(path, page, TileOffsets=offsets, TileByteCounts=sizes)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def claim_jpeg_size(path, start, width, height):
    """Change the size in the frame header of the first JPEG stream after `start`."""
    overwrite(
        path, path.read_bytes().index(b"\xff\xc0\x00\x11", start) + 5, struct.pack(">HH", height, width)
    )
