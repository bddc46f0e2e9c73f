"""Recognition of a file's format from its first bytes and its suffix."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from stainops.formats.header_file import HeaderFile

TIFF, PNG, JPEG, DICOM = "TIFF", "PNG", "JPEG", "DICOM WSI"
MIRAX, VMS, VMU, CZI = "3DHISTECH MIRAX", "Hamamatsu VMS", "Hamamatsu VMU", "Zeiss CZI"
OTHER_DICOM = "DICOM that is not a whole-slide image"

# For these formats the suffix overrides the content, because the main file may be text, or a JPEG or TIFF
# thumbnail that must not be mistaken for the slide.
_FORMAT_BY_SUFFIX = {
    ".mrxs": MIRAX,
    ".vsi": "Olympus VSI",
    ".vms": VMS,
    ".vmu": VMU,
    ".ndpis": "Hamamatsu NDPIS",
}
_FALLBACK_FORMAT_BY_SUFFIX = {
    ".czi": CZI,
    ".zvi": "Zeiss ZVI",
    ".isyntax": "Philips iSyntax",
    ".i2syntax": "Philips iSyntax",
    ".bif": "Ventana BIF",
    ".svslide": "Sakura SVSlide",
    ".kfb": "KFBIO KFB",
    ".sdpc": "Sqray SDPC",
    ".mds": "Motic MDS",
    ".mdsx": "Motic MDS",
    ".nd2": "Nikon ND2",
    ".lif": "Leica LIF",
}
_COMMON_SUFFIXES = ".svs .avs .ndpi .scn .tif .tiff .btf .tf2 .tf8 .qptiff .dcm .dicom .png .jpg .jpeg"
SLIDE_SUFFIXES = frozenset({*_COMMON_SUFFIXES.split(), *_FORMAT_BY_SUFFIX, *_FALLBACK_FORMAT_BY_SUFFIX})
"""The suffixes that mark a file as a slide. If its content is unknown, it is reported and not skipped."""

_SIGNATURES = (
    (128, b"DICM", DICOM),  # DICOM precedes TIFF because its preamble may be a valid TIFF header.
    (8, b"\x18\x00IS", "Olympus VSI"),
    (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), TIFF),
    (0, b"\x89PNG\r\n\x1a\n", PNG),
    (0, b"\xff\xd8\xff", JPEG),
    (0, b"ZISRAWFILE", CZI),
    (0, b"[Virtual Microscope Specimen]", VMS),
    (0, b"[Uncompressed Virtual Microscope Specimen]", VMU),
    (0, (b"\0\0\0\x0cjP  \r\n\x87\n", b"\xff\x4f\xff\x51"), "plain JPEG 2000"),
    (8, b"WEBPVP8", "plain WebP"),
)
_HEAD_BYTES = 512


@dataclass(frozen=True)
class FormatInfo:
    """The format of a file and, for DICOM, its place in a series."""

    format: str
    """The container format. Every vendor's TIFF is "TIFF" until it is opened."""
    series: str | None = None
    """The UID that the instances of one DICOM slide share."""
    is_volume: bool = True
    """Whether the file holds the scan itself, and not a DICOM label, overview or thumbnail."""
    width: int = 0
    """The width in pixels of a DICOM instance's whole image."""
    is_resampled: bool = False
    """Whether a DICOM instance is marked as downsampled from a finer one. Not all writers mark it."""


def format_of(file: HeaderFile) -> str | None:
    """Return the name of the file's format, supported or not, or None if it is no known kind of image."""
    suffix = PurePosixPath(file.entry.location.name).suffix.lower()
    if suffix in _FORMAT_BY_SUFFIX:
        return _FORMAT_BY_SUFFIX[suffix]
    head = file.read_at(0, _HEAD_BYTES)
    for offset, signature, format in _SIGNATURES:
        if head.startswith(signature, offset):
            return format
    if head.lstrip().startswith((b"<DataObject", b"<?xml")) and b"DPUfsImport" in head and suffix != ".xml":
        return "Philips iSyntax"
    if head.startswith(b"BM") and int.from_bytes(head[2:6], "little") == file.size:
        return "BMP"
    return _FALLBACK_FORMAT_BY_SUFFIX.get(suffix)
