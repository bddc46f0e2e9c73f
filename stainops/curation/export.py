"""Finished slides as files outside their dataset, whatever outputs it has.

A slide's normalised patches as files, under the paths that they have in SOURCE.
"""

import itertools
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np
from PIL import Image

from stainops.archive.names import match_glob
from stainops.errors import SetupError, StainopsError, StorageError
from stainops.formats.slide import Box, image_file
from stainops.storage import Location, concurrently
from stainops.store.dataset import Dataset
from stainops.store.images.reading import Chunks, SlidePixels
from stainops.store.images.tiff import TiffWriter
from stainops.store.images.writer import encode_chunks, write_files
from stainops.store.index import Index
from stainops.store.layout import CHUNK, Block, Cell, Pixels, Planes
from stainops.tiles.patches import bands_of_patches, patch_facts

_RGB = Pixels.of("normalized", 3)
_ROWS_AT_ONCE = 4  # of chunks
_MAX_THREADS = 8


@dataclass(frozen=True)
class Export:
    slide_id: str
    file: Location
    failure: str | None = None
    patches: int = 0
    """How many files were written under `file`, which is then a folder."""

    def __str__(self) -> str:
        if self.failure:
            return f"{self.slide_id} is not exported: {self.failure}"
        return (
            f"{self.patches:,} patches of {self.slide_id} under {self.file}"
            if self.patches
            else str(self.file)
        )


def export(
    dest: str | os.PathLike[str], slides: Sequence[str], out: str | os.PathLike[str], *, quality: int
) -> Iterator[Export]:
    """Write the slides that these IDs or globs name: one to the file `out`, or any number into that folder.

    Nothing is replaced. In a folder, a slide's earlier export counts as done, so an export can be resumed.
    A slide of patches becomes a file for each patch.
    """
    if not 1 <= quality <= 100:
        raise SetupError(f"the JPEG quality must be from 1 to 100, not {quality}")
    dataset, target = Dataset.open(dest), Location.parse(out, "dest")
    slide_ids = _chosen(dataset, slides)
    if _is_file_name(os.fspath(out)):
        if len(slide_ids) > 1:
            raise SetupError(f"{len(slide_ids)} slides cannot go into the one file {target}; give a folder")
        if (slide := SlidePixels(dataset, slide_ids[0])).record.mosaic:
            raise SetupError(f"patches cannot go into the one file {target}; give a folder")
        _require_vacant(target)
        _export_slide(slide, target, quality)
        yield Export(slide_ids[0], target)
        return
    for slide_id in slide_ids:
        yield _export_into(target, dataset, slide_id, quality)


def _export_into(folder: Location, dataset: Dataset, slide_id: str, quality: int) -> Export:
    file = folder / f"{slide_id}.tif"
    try:
        slide = SlidePixels(dataset, slide_id)
        if slide.record.mosaic:
            export_patches(slide, dataset, folder, quality)
            return Export(slide_id, folder, patches=slide.record.patch_count or 0)
        _export_slide(slide, file, quality)
    except StainopsError as error:
        return Export(slide_id, file, str(error))
    return Export(slide_id, file)


def _chosen(dataset: Dataset, patterns: Sequence[str]) -> list[str]:
    slide_ids = [row.slide_id for row in Index(dataset).sorted_rows() if row.has_output]
    chosen = []
    for pattern in patterns:
        # Where nothing fits, `finished` says why.
        chosen += sorted(match_glob(slide_ids, pattern)) or [dataset.finished(pattern).record.slide_id]
    return list(dict.fromkeys(chosen))


def _is_file_name(out: str) -> bool:
    if re.search(r"\.(svs|ndpi|png|jpe?g|btf|dcm|zarr)$", out, re.IGNORECASE):
        raise SetupError(f"an export is a TIFF, so {out} must end in .tif, or be a folder")
    return out.lower().endswith((".tif", ".tiff"))


def _require_vacant(file: Location) -> None:
    if file.entry():
        raise SetupError(f"{file} exists, and an export replaces nothing; remove it or give another name")


def _export_slide(slide: SlidePixels, file: Location, quality: int) -> None:
    with _scratch(file) as scratch, ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS)) as pool:
        writer = TiffWriter(slide.record, slide.layout, _RGB, file, scratch, quality)
        if writer.is_current():
            return
        _require_vacant(file)
        _write_block(slide, writer, slide.layout.top, pool)
        _require_vacant(file)
        writer.finish()


@contextmanager
def _scratch(file: Location) -> Iterator[Location]:
    """Beside a local file, since the temporary folder may be small."""
    folder = Path(file.path).parent if file.is_local else Path(tempfile.gettempdir())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix=".", dir=folder)
    except OSError as error:
        raise StorageError(f"cannot write {file}: {error.strerror} in {folder}") from None
    with temporary as path:
        yield Location.parse(path)


def _write_block(slide: SlidePixels, writer: TiffWriter, block: Block, pool: Executor) -> Chunks:
    """Write a block after all beneath it, and return its coarse chunk."""
    layout = slide.layout
    cells = layout.chunks(block, layout.levels_of(block).start)
    each = pool.map if block.tier == 1 else map  # only the first tier's blocks take long
    children = each(lambda child: _write_block(slide, writer, child, pool), layout.children(block))
    chunks = zip(cells, children, strict=True) if block.tier else _read_chunks(slide, cells)
    files, coarse = encode_chunks([writer], block, chunks)
    write_files(files)
    return coarse


def _read_chunks(slide: SlidePixels, cells: Sequence[Cell]) -> Iterator[tuple[Cell, Chunks]]:
    for _, group in itertools.groupby(cells, lambda cell: cell[0] // _ROWS_AT_ONCE):
        band = list(group)
        rows, columns = zip(*band, strict=True)
        x, y = min(columns) * CHUNK, min(rows) * CHUNK
        last = slide.layout.box(0, (max(rows), max(columns)))
        planes = slide.read("normalized", 0, Box(x, y, last.x + last.width - x, last.y + last.height - y))
        for cell in band:
            box, chunk = slide.layout.box(0, cell), _RGB.blank()
            chunk[:, : box.height, : box.width] = planes[:, box.y - y :, box.x - x :][:, :CHUNK, :CHUNK]
            yield cell, {_RGB.name: chunk}


def export_patches(slide: SlidePixels, dataset: Dataset, folder: Location, quality: int) -> None:
    """A file that is already just what would be written counts as done. No other is replaced."""

    def write(path: str, planes: Planes) -> None:
        if not (file := folder / path).create(_encoded(planes, PurePosixPath(path).suffix.lower(), quality)):
            raise SetupError(f"{file} exists, and an export replaces nothing; give another folder")

    paths = iter(patch_facts(dataset, slide.record)["patch"].to_pylist())
    for band in bands_of_patches(slide):
        concurrently(lambda pair: write(*pair), zip(itertools.islice(paths, len(band)), band, strict=True))


def _encoded(planes: Planes, suffix: str, quality: int) -> bytes:
    image = Image.fromarray(np.moveaxis(planes, 0, -1))
    if suffix in (".jpg", ".jpeg"):
        return image_file(image, "JPEG", quality=quality, subsampling=0)
    if suffix in (".tif", ".tiff"):
        return image_file(image, "TIFF", compression="tiff_adobe_deflate")
    return image_file(image, "PNG", compress_level=1)
