"""DICOM WSI instances."""

import imagecodecs
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, encapsulate_extended

from tests.support.slide_files import SECRET, label, shrink
from tests.support.slide_files.tiffs import TILE, tiles_of, to_ycbcr

SERIES = "1.2.826.0.1.3680043.8.498.1"
_CODECS = {
    "jpeg": (
        uid.JPEGBaseline8Bit,
        "YBR_FULL_422",
        lambda tile: imagecodecs.jpeg8_encode(tile, 95, subsampling="422"),
    ),
    "jpeg2000": (
        uid.JPEG2000Lossless,
        "YBR_RCT",
        lambda tile: imagecodecs.jpeg2k_encode(tile, codecformat="j2k"),
    ),
    "ict": (uid.JPEG2000, "YBR_ICT", lambda tile: imagecodecs.jpeg2k_encode(tile, 60, codecformat="j2k")),
    "aperio": (
        uid.JPEG2000,
        "YBR_ICT",
        lambda tile: imagecodecs.jpeg2k_encode(to_ycbcr(tile), codecformat="j2k", reversible=True, mct=False),
    ),
    "jpegls": (uid.JPEGLSLossless, "RGB", imagecodecs.jpegls_encode),
    "raw": (uid.ExplicitVRLittleEndian, "RGB", lambda tile: tile.tobytes()),
}


def item(**attributes):
    dataset = Dataset()
    dataset.update(attributes)
    return dataset


def write_instance(
    path, rgb, *, codec="jpeg", kind="VOLUME", mpp=0.25, table="basic", tiles=None, places=None, **attributes
):
    """`tiles` takes the place of those of `rgb`. `places`, an (x, y, z) for each, makes the tiling sparse."""
    syntax, colours, encode = _CODECS[codec]
    frames = [encode(tile) for tile in (tiles_of(rgb) if tiles is None else tiles)]
    measures = item(PixelSpacing=[mpp / 1000] * 2, SpacingBetweenSlices=0.001)
    dataset = item(
        SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
        SOPInstanceUID=uid.generate_uid(entropy_srcs=[path.name]),
        StudyInstanceUID="1.2.3",
        SeriesInstanceUID=SERIES,
        PatientName=SECRET,
        Modality="SM",
        ImageType=["ORIGINAL", "PRIMARY", kind, "NONE"],
        DimensionOrganizationType="TILED_FULL" if places is None else "TILED_SPARSE",
        TotalPixelMatrixColumns=rgb.shape[1],
        TotalPixelMatrixRows=rgb.shape[0],
        TotalPixelMatrixFocalPlanes=1,
        Rows=TILE,
        Columns=TILE,
        NumberOfFrames=len(frames),
        SamplesPerPixel=3,
        PhotometricInterpretation=colours,
        PlanarConfiguration=0,
        BitsAllocated=8,
        BitsStored=8,
        HighBit=7,
        PixelRepresentation=0,
        OpticalPathSequence=[item(OpticalPathIdentifier="1", ICCProfile=bytes(200_000))],
        SharedFunctionalGroupsSequence=[item(PixelMeasuresSequence=[measures])],
    )
    dataset.update(attributes)
    if places is not None:
        dataset.PerFrameFunctionalGroupsSequence = [_frame_at(*place) for place in places]
    if codec == "raw":
        dataset.PixelData = b"".join(frames)
    elif table == "extended":
        dataset.PixelData, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = (
            encapsulate_extended(frames)
        )
    else:
        dataset.PixelData = encapsulate(frames, has_bot=table == "basic")
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def _frame_at(x, y, z):
    position = item(
        ColumnPositionInTotalImagePixelMatrix=x + 1,
        RowPositionInTotalImagePixelMatrix=y + 1,
        ZOffsetInSlideCoordinateSystem=z,
    )
    return item(PlanePositionSlideSequence=[position])


def write_series(folder, rgb, **options):
    """The paths of a label, a coarse level and the finest, in that order."""
    folder.mkdir(exist_ok=True)
    return [
        write_instance(folder / "a.dcm", label(), kind="LABEL", mpp=20, **options),
        write_instance(folder / "b.dcm", shrink(rgb, 4), mpp=1.0, **options),
        write_instance(folder / "c.dcm", rgb, **options),
    ]
