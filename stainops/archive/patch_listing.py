"""The slides of a table of patches, with their files as they are now under SOURCE."""

import unicodedata
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stainops.archive.content import Content
from stainops.archive.listing import ListedSlide
from stainops.archive.patch_list import PatchList, digest_of
from stainops.archive.slide_ids import fault_of, printable
from stainops.errors import SetupError, StorageError, some
from stainops.formats.slide import Slide
from stainops.storage import Location

_FILES = pa.schema({"typed": pa.string(), "patch": pa.string(), "bytes": pa.int64(), "version": pa.string()})


@dataclass(frozen=True, slots=True, kw_only=True)
class ListedPatches(ListedSlide):
    """A slide that has patches in place of `files`. Its place is SOURCE/ID, where no file need be."""

    patches: PatchList = field()
    total_bytes: int
    files_digest: str

    @property
    def location(self) -> Location:
        return self.patches.root if fault_of(self.id) else self.patches.root / self.id

    @property
    def size(self) -> int:
        return self.total_bytes

    @property
    def version(self) -> str:
        return self.files_digest

    def content(self) -> Content:
        if self.fault:
            raise StorageError(self.fault)
        return self.patches.content()

    def open(self, mpp: float | None = None) -> Slide:
        return self.patches.open(mpp)


def list_patches(source: Location, patches: pa.Table) -> list[ListedSlide]:
    """The slides of a `PatchTable`'s patches, sorted by ID. No patch costs a request of its own."""
    _require_each_once(patches)
    files = _files_in(source, pc.replace_substring_regex(patches["patch"], "/?[^/]*$", "").unique())
    numbers = pc.index_in(patches["patch"], files["typed"])
    if numbers.null_count == len(patches):
        raise SetupError(
            f"none of the table's patches, such as {patches['patch'][0]}, is under {source}; "
            "give as SOURCE the folder that their paths start from"
        )
    order = pc.sort_indices(patches, [("slide", "ascending"), ("patch", "ascending")]).to_numpy()
    ends = pc.run_end_encode(patches["slide"].take(order).combine_chunks()).run_ends.to_numpy()
    return [
        _listed(source, patches.take(own), files.take(numbers.take(own)))
        for own in np.split(order, ends[:-1])
    ]


def _require_each_once(patches: pa.Table) -> None:
    counts = pc.value_counts(patches["patch"])
    if repeated := counts.field("values").filter(pc.greater(counts.field("counts"), 1))[:1].to_pylist():
        first, second = patches.filter(pc.field("patch") == repeated[0])["line"][:2].to_pylist()
        raise SetupError(
            f"lines {first} and {second} of the table of patches both name {repeated[0]}; remove one"
        )


def _files_in(source: Location, folders: pa.Array) -> pa.Table:
    def files(folder: str) -> pa.Table:
        paths, sizes, versions = [], [], []
        for entry in (source / folder if folder else source).entries(deep=False):
            paths.append(printable(f"{folder}/{entry.location.name}".lstrip("/")))
            sizes.append(entry.size)
            versions.append(entry.version)
        typed = [unicodedata.normalize("NFC", path) for path in paths]  # macOS stores accents apart
        return pa.table([typed, paths, sizes, versions], schema=_FILES)

    return pa.concat_tables(source.each(files, folders.to_pylist())).combine_chunks()


def _listed(source: Location, rows: pa.Table, files: pa.Table) -> ListedPatches:
    name, files = rows["slide"][0].as_py(), files.drop_columns("typed")
    fault = fault_of(name)
    if missing := rows["patch"].filter(files["patch"].is_null()).to_pylist():
        fault = (
            f"{len(missing):,} of its {len(rows):,} patches are not under {source} ({some(missing)}); "
            "restore them, or take their rows out of the table"
        )
    facts = rows.drop_columns(["line", "slide", "patch"])
    patches = pa.table([*files.columns, *facts.columns], [*files.column_names, *facts.column_names])
    return ListedPatches(
        printable(name),
        (),
        fault,
        patches=PatchList.of(source, patches),
        total_bytes=pc.sum(files["bytes"], min_count=0).as_py(),
        files_digest=digest_of(files),
    )
