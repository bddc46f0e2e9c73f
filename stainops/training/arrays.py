"""Open a finished slide as pyramids of lazy arrays, which read or compute pixels only when sliced."""

import operator
import os
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from stainops.errors import SetupError
from stainops.formats.slide import Box
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.display import describe_size, slide_html
from stainops.store.images.reading import SlidePixels
from stainops.store.index import Index
from stainops.store.layout import CHUNK, ImageName, PixelFormat
from stainops.store.memory.statements import STATEMENTS_FILE
from stainops.store.records import DescribedRecord, Description, Record

if TYPE_CHECKING:
    import dask.array

_Pyramid = Literal[ImageName, "tiff"]


class LazyArray:
    """One pyramid level of a slide's image, as a lazy (c, y, x) array.

    Indexing it with integers and slices reads only the pixels asked for, and returns a NumPy array.
    """

    ndim = 3

    def __init__(self, slide: SlidePixels, output: _Pyramid, level: int) -> None:
        self._slide, self._output, self._level = slide, output, level
        pixels = PixelFormat.of("normalized" if output == "tiff" else output, slide.colour_map.channels)
        width, height = slide.layout.size(level)
        self.shape = pixels.channels, height, width
        self.chunks = pixels.channels, CHUNK, CHUNK
        self.dtype = np.dtype(pixels.dtype)

    def __repr__(self) -> str:
        return f"<LazyArray {self._output} level {self._level}: {self.shape} {self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self[...], dtype)

    def to_dask(self, chunk: int = 8 * CHUNK) -> "dask.array.Array":
        """Return this level as a Dask array. Its blocks have all channels and are `chunk` pixels square."""
        import dask.array

        record = self._slide.record
        token = dask.base.tokenize(
            record.model_dump_json(), self._slide.url(self._output), self._level, chunk
        )
        meta = np.empty((0, 0, 0), self.dtype)
        return dask.array.from_array(
            self, (-1, chunk, chunk), f"{self._output}-{token}", fancy=False, meta=meta
        )

    def __getitem__(self, key: Any) -> NDArray[Any]:
        channels, *area = _expand_index(key)
        (rows, in_rows), (columns, in_columns) = map(_range_to_read, area, self.shape[1:])
        if rows and columns:
            box = Box(columns.start, rows.start, len(columns), len(rows))
            planes = self._slide.read(self._output, self._level, box)
        else:
            planes = np.empty((len(self), len(rows), len(columns)), self.dtype)
        return planes[channels][..., in_rows, in_columns]


@dataclass(frozen=True)
class SlideArrays:
    """The images of one slide. Each is a pyramid: level 0 first, and each later level half the size."""

    normalized: tuple[LazyArray, ...]
    concentrations: tuple[LazyArray, ...]
    tiff: tuple[LazyArray, ...]
    _dataset: Dataset = field(repr=False)
    _record: Record = field(repr=False)

    @cached_property
    def record(self) -> DescribedRecord:
        """The slide's record and facts, such as `mpp`, `profile`, `centre`, `patient` and `label`."""
        dataset = self._dataset
        files = [dataset.root / "slides.parquet", dataset.root / STATEMENTS_FILE, dataset.ledger.pending]
        versions = tuple(entry and entry.version for entry in dataset.root.each(Location.entry, files))
        description = _descriptions(dataset.root, versions).get(self._record.source_key, Description())
        return DescribedRecord(**dict(self._record), **dict(description))

    def __repr__(self) -> str:
        size = describe_size(self._record)
        return f"<slide {self._record.slide_id}: {size}, in the pyramids normalized, concentrations and tiff>"

    def _repr_html_(self) -> str:
        return slide_html(self._dataset.ledger, self._record)


def open_slide(dest: str | os.PathLike[str], slide_id: str | None = None) -> SlideArrays:
    """Open a finished slide of a dataset as lazy arrays, without reading a pixel.

    An exact image that the dataset does not store is computed as it is read.

    Args:
        dest: The dataset's path or URL.
        slide_id: The slide's path under SOURCE. It must be given.

    Returns:
        The slide's `record` and three pyramids, each a tuple of lazy arrays with level 0 first:
        `normalized` is (3, y, x) uint8, and `concentrations` is (2, y, x) float16, or (3, y, x) with a
        residual. `tiff` is `normalized` as the slide's TIFF holds it, and can be read only if it has one.
        Slicing a level gives a NumPy array, and its `to_dask()` gives a Dask array.

    Raises:
        SetupError: `slide_id` is missing, `dest` is not a dataset, or it has no finished slide of that name.

    Example:
        >>> slide = stainops.open_slide("demo", "centre-a/slide-a01.tiff")
        >>> slide.normalized[0][:, :100, :200].shape
        (3, 100, 200)
        >>> haematoxylin = slide.concentrations[0][0, :256, :256]
        >>> haematoxylin.shape, haematoxylin.dtype
        ((256, 256), dtype('float16'))
    """
    if slide_id is None:
        raise SetupError(
            f"open_slide needs a dataset and one of its slides, as in open_slide(DEST, 'centre/a.svs'), "
            f"and not only {os.fspath(dest)!r}. For a slide's own file, stainops.fit(path) gives its "
            "profile, and `stainops run` makes a dataset of its folder"
        )
    dataset = Dataset.open(dest)
    slide = SlidePixels(dataset, slide_id)

    def pyramid(output: _Pyramid) -> tuple[LazyArray, ...]:
        return tuple(LazyArray(slide, output, level) for level in range(slide.layout.levels))

    return SlideArrays(
        pyramid("normalized"), pyramid("concentrations"), pyramid("tiff"), dataset, slide.record
    )


@lru_cache(maxsize=1)
def _descriptions(root: Location, versions: tuple[str | None, ...]) -> dict[str, Description]:
    """Return the facts of a dataset's slides by source key. They are read again when `versions` change."""
    return {row.source_key: row.description for row in Index(Dataset.open(root.url)).sorted_rows()}


def _expand_index(key: Any) -> list[int | slice]:
    """Return a NumPy-style index as one integer or slice for each of the three axes."""
    parts = list(key) if isinstance(key, tuple) else [key]
    gap = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    del parts[gap : gap + 1]
    if len(parts) > LazyArray.ndim:
        raise IndexError("too many indices: the axes are (c, y, x)")
    parts[gap:gap] = [slice(None)] * (LazyArray.ndim - len(parts))
    try:
        return [part if isinstance(part, slice) else operator.index(part) for part in parts]
    except TypeError:
        raise IndexError(
            "a lazy array takes integers and slices; slice first, then index the result"
        ) from None


def _range_to_read(part: int | slice, length: int) -> tuple[range, int | slice]:
    """Return the contiguous pixels to read along an axis, and the index that picks `part` out of them."""
    chosen = range(length)[part]
    if isinstance(chosen, int):
        return range(chosen, chosen + 1), 0
    if not chosen:
        return range(0), slice(None)
    first, last = sorted((chosen[0], chosen[-1]))
    return range(first, last + 1), slice(None, None, chosen.step)
