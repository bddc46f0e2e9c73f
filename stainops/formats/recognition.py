"""What kind of file this is, from its first bytes."""

from dataclasses import dataclass
from pathlib import PurePosixPath

from stainops.formats.header_file import HeaderFile

TIFF, PNG, JPEG, DICOM = "TIFF", "PNG", "JPEG", "DICOM WSI"
MIRAX, VMS, VMU, CZI = "3DHISTECH MIRAX", "Hamamatsu VMS", "Hamamatsu VMU", "Zeiss CZI"
OTHER_DICOM = "DICOM that is not a whole-slide image"

# The main file of some of these is text, or a thumbnail in JPEG or TIFF that must not pass for the slide.
_NAMED_BY_SUFFIX = {
    ".mrxs": MIRAX,
    ".vsi": "Olympus VSI",
    ".vms": VMS,
    ".vmu": VMU,
    ".ndpis": "Hamamatsu NDPIS",
}
_NAMED_BY_SUFFIX_IF_UNKNOWN = {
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
_READ_SUFFIXES = ".svs .avs .ndpi .scn .tif .tiff .btf .tf2 .tf8 .qptiff .dcm .dicom .png .jpg .jpeg"
SLIDE_SUFFIXES = frozenset({*_READ_SUFFIXES.split(), *_NAMED_BY_SUFFIX, *_NAMED_BY_SUFFIX_IF_UNKNOWN})
"""A file with one of these is meant as a slide, so it must fail by name if its content is not recognised."""

_SIGNATURES = (
    (128, b"DICM", DICOM),  # before TIFF, as a DICOM file's preamble may make it a TIFF file too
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
_HEAD = 512


@dataclass(frozen=True)
class Recognised:
    format: str
    """Of the container: every vendor's TIFF is "TIFF" until it is opened."""
    series: str | None = None
    """The UID that the instances of one DICOM slide share."""
    is_volume: bool = True
    """False for a DICOM label, overview or thumbnail."""
    width: int = 0
    """Of a DICOM instance's whole image."""
    is_resampled: bool = False
    """Whether a DICOM instance says that it was made from a finer one. Not all writers say so."""


def format_of(file: HeaderFile) -> str | None:
    suffix = PurePosixPath(file.entry.location.name).suffix.lower()
    if suffix in _NAMED_BY_SUFFIX:
        return _NAMED_BY_SUFFIX[suffix]
    head = file.at(0, _HEAD)
    for offset, signature, format in _SIGNATURES:
        if head.startswith(signature, offset):
            return format
    if head.lstrip().startswith((b"<DataObject", b"<?xml")) and b"DPUfsImport" in head and suffix != ".xml":
        return "Philips iSyntax"
    if head.startswith(b"BM") and int.from_bytes(head[2:6], "little") == file.size:
        return "BMP"
    return _NAMED_BY_SUFFIX_IF_UNKNOWN.get(suffix)
