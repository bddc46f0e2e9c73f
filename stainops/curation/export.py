"""`stainops export`: write finished slides as files outside their dataset, whichever outputs it stores.

A whole slide becomes one pyramidal OME-TIFF. A slide of patches becomes a file for each patch, under the path
that the patch has in SOURCE. A slide of which only the dataset's TIFF is left is copied from that.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from stainops.archive.names import match_finished
from stainops.errors import SetupError, StainopsError, StorageError, counted
from stainops.formats.slide import Box, encode_image
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.images.outputs import OUTPUTS
from stainops.store.images.reading import Chunks, SlidePixels
from stainops.store.images.tiff import TiffWriter
from stainops.store.images.tiff_file import QUALITY
from stainops.store.images.writer import encode_chunks, write_files
from stainops.store.index import Index
from stainops.store.layout import CHUNK, Block, Cell, PixelFormat, Planes
from stainops.tiles.patches import read_bands, read_patch_bands, read_patch_facts

_RGB = PixelFormat.of("normalized", 3)
_CHUNK_ROWS_PER_READ = 4
_MAX_THREADS = 8


@dataclass(frozen=True)
class Export:
    """The result of exporting one slide. As a string, it is the line to show to the user."""

    slide_id: str
    file: Location
    failure: str | None = None
    """The reason why the slide was not exported, if it was not."""
    patches: int = 0
    """The number of patch files under `file`, which is then a folder, or 0 for a whole slide."""
    is_copy: bool = False
    """Whether the file has the tiles of the dataset's TIFF, because the slide's source is out of reach."""

    def __str__(self) -> str:
        if self.failure:
            return f"{self.slide_id} is not exported: {self.failure}"
        if self.patches:
            return f"{counted(self.patches, 'patches')} of {self.slide_id} under {self.file}"
        if self.is_copy:
            return f"{self.file} (without its source: a copy of the stored TIFF, at quality {QUALITY})"
        return str(self.file)


def export(
    dest: str | os.PathLike[str], slides: Sequence[str], out: str | os.PathLike[str], *, quality: int
) -> Iterator[Export]:
    """Export the slides that these IDs or globs name, and yield the result for each.

    `out` is a .tif file for one slide, or a folder for any number. No file is replaced. A slide's earlier
    export counts as done, so an export can be resumed.
    """
    if not 1 <= quality <= 100:
        raise SetupError(f"the JPEG quality must be from 1 to 100, not {quality}")
    dataset, target = Dataset.open(dest), Location.parse(out, "dest")
    slide_ids = _select_slides(dataset, slides)
    if _is_file_name(os.fspath(out)):
        if len(slide_ids) > 1:
            raise SetupError(f"{len(slide_ids)} slides cannot go into the one file {target}; give a folder")
        if (slide := SlidePixels(dataset, slide_ids[0])).record.mosaic:
            raise SetupError(f"patches cannot go into the one file {target}; give a folder")
        _require_absent(target)
        yield _export_slide(slide, dataset, target, quality)
    else:
        for slide_id in slide_ids:
            yield _export_into(target, dataset, slide_id, quality)


def _export_into(folder: Location, dataset: Dataset, slide_id: str, quality: int) -> Export:
    """Export one slide into a folder. A failure is returned in the result, and not raised."""
    file = folder / f"{slide_id}.tif"
    try:
        slide = SlidePixels(dataset, slide_id)
        if slide.record.mosaic:
            _export_patches(slide, dataset, folder, quality)
            return Export(slide_id, folder, patches=slide.record.patch_count or 0)
        return _export_slide(slide, dataset, file, quality)
    except StainopsError as error:
        return Export(slide_id, file, str(error))


def _select_slides(dataset: Dataset, patterns: Sequence[str]) -> list[str]:
    """Return the IDs of the finished slides that match any pattern, or raise if a pattern matches none."""
    rows, chosen = Index(dataset).sorted_rows(), []
    for pattern in patterns:
        # If nothing matches, `finished` raises an error that says why.
        chosen += match_finished(rows, pattern) or [dataset.finished_plan(pattern).record.slide_id]
    return list(dict.fromkeys(chosen))


def _is_file_name(out: str) -> bool:
    """Return whether `out` names a TIFF file and not a folder. Raise if it names another image format."""
    if re.search(r"\.(svs|ndpi|png|jpe?g|btf|dcm|zarr)$", out, re.IGNORECASE):
        raise SetupError(f"an export is a TIFF, so {out} must end in .tif, or be a folder")
    return out.lower().endswith((".tif", ".tiff"))


def _require_absent(file: Location) -> None:
    if file.entry():
        raise SetupError(f"{file} exists, and an export replaces nothing; remove it or give another name")


def _export_slide(slide: SlidePixels, dataset: Dataset, file: Location, quality: int) -> Export:
    """Write a whole slide as a TIFF, unless the file already holds this export."""
    done = Export(slide.record.slide_id, file)
    with _scratch_folder(file) as scratch, ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        writer = TiffWriter(slide.record, slide.layout, _RGB, file, scratch, quality)
        if writer.is_current():
            return done
        if slide.has_only_tiff:  # Compressing its tiles again, at any quality, could only lose more.
            if not (writer := replace(writer, quality=QUALITY)).is_current():
                _require_absent(file)
                writer.copy_from(OUTPUTS["tiff"].place(dataset, done.slide_id))
            return replace(done, is_copy=True)
        _require_absent(file)
        _write_block(slide, writer, slide.layout.top, pool)
        _require_absent(file)
        writer.finish()
    return done


@contextmanager
def _scratch_folder(file: Location) -> Iterator[Location]:
    """Yield a temporary folder, beside `file` if that is local, since the system's may be small."""
    folder = Path(file.path).parent if file.is_local else Path(tempfile.gettempdir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".", dir=folder)
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror} in {folder}") from None
    with temporary as path:
        yield Location.parse(path)


def _write_block(slide: SlidePixels, writer: TiffWriter, block: Block, pool: Executor) -> Chunks:
    """Write a block of the pyramid after the finer blocks beneath it, and return its downsampled chunk."""
    layout = slide.layout
    cells = layout.chunks(block, layout.levels_of(block).start)
    # Only the finest blocks take long enough to need threads.
    map_blocks = pool.map if block.tier == 1 else map
    children = map_blocks(lambda child: _write_block(slide, writer, child, pool), layout.children(block))
    chunks = zip(cells, children, strict=True) if block.tier else _read_chunks(slide, cells)
    files, coarse = encode_chunks([writer], block, chunks)
    write_files(files)
    return coarse


def _read_chunks(slide: SlidePixels, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Chunks]]:
    """Yield the normalised full-resolution chunk of each cell, reading a few rows of chunks at a time."""
    for _, group in itertools.groupby(cells, lambda cell: cell[0] // _CHUNK_ROWS_PER_READ):
        band = list(group)
        rows, columns = zip(*band, strict=True)
        x, y = min(columns) * CHUNK, min(rows) * CHUNK
        last = slide.layout.box(0, (max(rows), max(columns)))
        planes = slide.read("normalized", 0, Box(x, y, last.x + last.width - x, last.y + last.height - y))
        for cell in band:
            box, chunk = slide.layout.box(0, cell), _RGB.blank()
            chunk[:, : box.height, : box.width] = planes[:, box.y - y :, box.x - x :][:, :CHUNK, :CHUNK]
            yield cell, {_RGB.name: chunk}


def _export_patches(slide: SlidePixels, dataset: Dataset, folder: Location, quality: int) -> None:
    """Write a file for each patch. An identical file counts as done, and any other is an error."""

    def write(path: str, image: Image.Image) -> None:
        content = _encode_patch(image, PurePosixPath(path).suffix.lower(), quality)
        found = (file := folder / path).read_if_present()  # Some stores let `create` replace a file.
        if not (file.create(content) if found is None else found == content):
            raise SetupError(f"{file} exists, and an export replaces nothing; give another folder")

    paths, mosaic = iter(read_patch_facts(dataset, slide.record)["patch"].to_pylist()), slide.record.mosaic
    if mosaic and mosaic.sizes:
        for number, path in enumerate(paths):
            write(path, _read_region(slide, mosaic.box(number)))
        return
    for band in read_patch_bands(slide):
        patches = zip(itertools.islice(paths, len(band)), map(_as_image, band), strict=True)
        concurrently(lambda pair: write(*pair), patches)


def _read_region(slide: SlidePixels, box: Box) -> Image.Image:
    """Return a normalised region. It is read in bands, so that only one copy of it is in memory."""
    image, top = Image.new("RGB", (box.width, box.height)), 0
    for band in map(_as_image, read_bands(slide, box)):
        image.paste(band, (0, top))
        top += band.height
    return image


def _as_image(planes: Planes) -> Image.Image:
    return Image.fromarray(np.moveaxis(planes, 0, -1))


def _encode_patch(image: Image.Image, suffix: str, quality: int) -> bytes:
    """Encode an image as JPEG or TIFF if the suffix says so, and else as PNG."""
    if suffix in (".jpg", ".jpeg"):
        return encode_image(image, "JPEG", quality=quality, subsampling=0)
    if suffix in (".tif", ".tiff"):
        return encode_image(image, "TIFF", compression="tiff_adobe_deflate")
    return encode_image(image, "PNG", compress_level=1)
