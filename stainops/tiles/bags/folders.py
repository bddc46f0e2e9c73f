"""The folders under DEST/features: listing their bags, keeping their tables, and forgetting slides in them.

A folder's slides.parquet is derived, and no verdict is ever read from it. It only saves reading the header of
a bag whose file is unchanged. A command that moves or deletes bags, or writes a table, holds the short lease
`bags_lease` and reads all that it needs within it, so the last writer has seen every other's change.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pyarrow as pa

from stainops.archive.names import path_fault
from stainops.digests import digest
from stainops.errors import SetupError, counted
from stainops.models import as_command_line
from stainops.notices import notify
from stainops.storage import Entry, Location, move_file, remove_partial_files
from stainops.storage.parquet import open_parquet, parquet_bytes
from stainops.store.dataset import Dataset
from stainops.store.lease import Lease
from stainops.store.memory.forgotten import Deletion
from stainops.tiles.bags.files import Bag, copy_bag, file_version
from stainops.tiles.bags.recipe import RECIPE_FILE, FeatureRecipe, tiling_of
from stainops.tiles.bags.states import BagRow, IndexedSlide, bag_path, indexed_slides, judge_bags
from stainops.tiles.index import CurrentSlides, IndexReader, index_file, index_files

_TABLE_FILE = "slides.parquet"
# A bag that is set aside does not end in .h5, so no other program takes it for one of the folder's.
_BAG_PATH = re.compile(r"set-aside/[0-9a-f]+/(.+)\.old|(.+)\.h5", re.DOTALL)
_HEADER_FIELDS = [field.name for field in fields(Bag) if field.name != "file"]
_SCHEMA = pa.schema(
    {
        **dict.fromkeys(["file", "slide_id", "patient", "centre", "label"], pa.string()),
        "value": pa.float64(),
        "event": pa.bool_(),
        "split": pa.string(),
        "fold": pa.int32(),
        "out_of_date": pa.bool_(),
        "reason": pa.string(),
        **dict.fromkeys(["tiles", "width", "input_size", "offset", "bytes"], pa.int64()),
        **dict.fromkeys(["layout", "source_key", "digest", "version"], pa.string()),
    }
)


@dataclass(frozen=True)
class Survey:
    """The bags of one folder, as judged against one index."""

    folder: Location
    recipe: FeatureRecipe | None
    rows: list[BagRow]
    indexed: list[IndexedSlide]
    files: dict[str, Entry]
    """All files that are named like bags, by their paths within the folder. Some may not be readable."""
    problem: str | None
    """Why the folder cannot be served with this index and what to do about it, or None if it can."""

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def served(self) -> dict[str, BagRow]:
        """The bags that are up to date, by their slides' keys."""
        return {row.slide.key: row for row in self.rows if row.slide and not row.reason}

    @property
    def out_of_date(self) -> list[BagRow]:
        return [row for row in self.rows if row.reason]

    @property
    def bagless(self) -> list[IndexedSlide]:
        """The slides of the index that are not held, and have no bag that is up to date."""
        served = self.served
        wanted = (slide for slide in self.indexed if not slide.is_held)
        return [slide for slide in wanted if slide.fault or not (slide.row and slide.row.key in served)]

    @property
    def headline(self) -> str:
        """One line about the folder, as `stainops status` prints it."""
        if self.problem:
            return self.problem
        summary = self.summary()
        bags = counted(summary["up_to_date"], "bags")
        counts = f"features/{self.name}: {bags} up to date, {len(self.out_of_date)} not"
        lacking = summary["without_bag"]
        return (
            f"{counts}; {counted(lacking, 'slides', '[needs|need]')} `stainops embed`" if lacking else counts
        )

    def summary(self) -> dict[str, Any]:
        """Return the folder's state, as `stainops status --json` prints it."""
        return {
            "up_to_date": len(self.served),
            "out_of_date": [{"file": row.file, "reason": row.reason} for row in self.out_of_date],
            "without_bag": [s.row.slide_id if s.row else s.cells["slide_id"] for s in self.bagless],
            "problem": self.problem,
        }

    def write_table(self) -> None:
        """Write the folder's slides.parquet, unless it is right already. The caller must hold the lease."""
        cells = [
            row._asdict()
            | {name: getattr(row.bag, name) for name in _HEADER_FIELDS}
            | {"slide_id": row.slide and row.slide.slide_id, "source_key": row.source_key}
            | {"out_of_date": bool(row.reason), "bytes": self.files[row.file].size}
            for row in self.rows
        ]
        content, file = parquet_bytes(pa.Table.from_pylist(cells, _SCHEMA)), self.folder / _TABLE_FILE
        earlier = file.read_if_present()
        if content != earlier and (earlier or self.rows):
            file.write(content)
        remove_partial_files(file)


class Surveyor:
    """Judges folders of bags against the dataset as it is when this is created. Each index is read once."""

    def __init__(self, dataset: Dataset) -> None:
        self._root, self.current = dataset.root, CurrentSlides(dataset)
        self.index = cache(IndexReader)
        self._slides = cache(lambda file: indexed_slides(self.index(file), self.current))

    def survey(
        self,
        folder: Location,
        recipe: FeatureRecipe | None = None,
        index: Location | None = None,
        entries: Iterable[Entry] | None = None,
    ) -> Survey:
        """Return the state of a folder. Nothing is written.

        The recipe and the index are by default the folder's own. `entries` are its files, if they are known.
        """
        listed = folder.entries() if entries is None else entries
        files = {path: e for e in listed if _BAG_PATH.fullmatch(path := e.location.path_under(folder) or "")}
        bags, indexed, unfit = _read_headers(folder, files), [], None
        try:
            if not (recipe := recipe or FeatureRecipe.read(folder)):
                raise SetupError(f"there is no {folder / RECIPE_FILE}; `stainops embed` writes it")
            indexed = self._slides(index := index or self._root / recipe.index)
            if problem := self._tiling_problem(folder, recipe, index):
                unfit = "the index is cut with another tiling"
            elif len(bags) < len(files) and not find_spec("h5py"):
                problem = f"reading the bags in {folder} needs h5py; install the extra `stainops[embed]`"
        except SetupError as error:
            problem = f"the features {folder.name!r} cannot be served: {error}"
            unfit = "its index or features.json cannot be read"
        return Survey(
            folder, recipe, judge_bags(bags, recipe, self.current, indexed, unfit), indexed, files, problem
        )

    def _tiling_problem(self, folder: Location, recipe: FeatureRecipe, index: Location) -> str | None:
        """Say how an index is cut otherwise than a folder's bags, and what to do, or return None."""

        def differences(file: Location) -> dict[str, Any]:
            return recipe.options_to_restore(tiling_of(self.index(file)), self.current.scales())

        if not (restoring := differences(index)):
            return None
        # A number is written in full, since a rounded scale may give other tiles.
        options = as_command_line(
            {name: value if value is None else str(value) for name, value in restoring.items()}
        )
        default, advice = index_file(self._root), []
        if options and index == default:
            advice.append(f"`stainops tiles {shlex.quote(str(self._root))} {options}` restores it")
        for file in index_files(self._root):
            with suppress(SetupError):
                if file != default and not differences(file):
                    advice.append(f"the frozen index {file.name.removesuffix('.parquet')!r} has it")
                    break
        return (
            f"the features {folder.name!r} were made with another tiling ({options or 'no known scale'}) "
            f"than {index.path_under(self._root)} has{'; ' if advice else ''}{', and '.join(advice)}"
        )


def bags_lease(dataset: Dataset) -> Lease:
    return Lease(dataset.ledger.bag_tables, wait=True)


def feature_folders(root: Location) -> dict[Location, list[Entry]]:
    """Return the files in each folder under DEST/features, from one listing."""
    top, folders = root / "features", defaultdict(list)
    for entry in top.entries():
        name, is_inside, _ = (entry.location.path_under(top) or "").partition("/")
        if is_inside:
            folders[top / name].append(entry)
    return dict(folders)


def survey_folders(dataset: Dataset) -> list[Survey]:
    """Return the state of each folder that `stainops embed` has written. Nothing is written."""
    if not (folders := _own_folders(dataset.root)):
        return []
    surveyor = Surveyor(dataset)
    return [surveyor.survey(folder, entries=entries) for folder, entries in folders.items()]


def update_bag_tables(dataset: Dataset) -> list[Survey]:
    """Bring every folder's table up to date, and return the folders' states."""
    if not _own_folders(dataset.root):
        return []
    with bags_lease(dataset):
        for survey in (surveys := survey_folders(dataset)):
            survey.write_table()
    return surveys


def set_aside(folder: Location, file: str, entry: Entry) -> None:
    """Move a file out of the way of a new bag, within its folder. The caller must hold the lease."""
    move_file(entry.location, folder / _aside_path(_name_in(file), entry))


def delete_bags(folder: Location, files: Iterable[str]) -> None:
    """Delete files of a folder, and the subfolders that become empty, as those may name a patient too."""
    paths = list(files)
    folder.each(Location.delete, [folder / path for path in paths])
    for path in paths if folder.is_local else ():
        with suppress(OSError):
            for parent in Path((folder / path).path).parents[: path.count("/")]:
                parent.rmdir()


def forget_bags(dataset: Dataset, deletion: Deletion) -> None:
    """Delete the bags of forgotten slides, under whatever name they lie, and those of no other slide.

    A file that does not show whose it is goes if it has a name that one of those slides has had. The bag of
    another slide that lies under such a name, as after a swap, gets its own slide's name.
    """
    if not feature_folders(dataset.root):
        return
    keys, names = deletion.source_keys, {name for name in deletion.names if not path_fault(name)}
    with bags_lease(dataset):
        surveyor = Surveyor(dataset)
        for folder, entries in feature_folders(dataset.root).items():
            survey = surveyor.survey(folder, entries=entries)
            owners = {row.file: row.source_key for row in survey.rows if row.source_key}
            for name in names:
                remove_partial_files(folder / bag_path(name))
            theirs = [f for f in survey.files if (owners[f] in keys if f in owners else _name_in(f) in names)]
            # The names without a file are included for the sake of their empty folders.
            delete_bags(folder, [*theirs, *(set(map(bag_path, names)) - survey.files.keys())])
            taken = survey.files.keys() - set(theirs)
            for row in survey.rows:
                if row.file in taken and _name_in(row.file) in names and row.slide:
                    _rename_after_slide(survey, row, row.slide.slide_id, taken)


def _rename_after_slide(survey: Survey, row: BagRow, slide_id: str, taken: Collection[str]) -> None:
    """Give a bag its slide's present ID. It is set aside if it is out of date, or if that path is taken."""
    if _name_in(row.file) == slide_id:
        return
    entry, file = survey.files[row.file], bag_path(slide_id)
    target = survey.folder / (_aside_path(slide_id, entry) if row.reason or file in taken else file)
    if find_spec("h5py"):
        copy_bag(row.bag, entry, target, slide_id)
    else:
        move_file(entry.location, target)
        notify(f"{target} may hold a forgotten slide's name, which cannot be erased without h5py")
    delete_bags(survey.folder, [row.file])


def _aside_path(slide_id: str, entry: Entry) -> str:
    return f"set-aside/{digest(file_version(entry))[:12]}/{slide_id}.old"


def _name_in(file: str) -> str:
    """Return the slide ID under which a bag was written, given its path within the folder."""
    match = _BAG_PATH.fullmatch(file)
    assert match
    return match[1] or match[2]


def _own_folders(root: Location) -> dict[Location, list[Entry]]:
    return {
        folder: entries
        for folder, entries in feature_folders(root).items()
        if any(entry.location in (folder / RECIPE_FILE, folder / _TABLE_FILE) for entry in entries)
    }


def _read_headers(folder: Location, files: Mapping[str, Entry]) -> dict[str, Bag]:
    """Return the complete bags among a folder's files. Only those that the table does not know are opened."""
    known: dict[str, dict[str, Any]] = {}
    with suppress(pa.ArrowException, OSError, KeyError):  # A damaged table is written again.
        table = open_parquet((folder / _TABLE_FILE).read_if_present() or b"").read()
        known = {cells["file"]: cells for cells in table.select(_SCHEMA.names).to_pylist()}
    # A bag that does not state its slide keeps the one that it was once matched with.
    owners = {cells["digest"]: cells["source_key"] for cells in known.values()}
    can_open = bool(find_spec("h5py"))

    def read(file: str) -> Bag | None:
        entry, cells = files[file], known.get(file)
        # Copying a dataset changes all versions. Without h5py nothing is served, and the size has to do.
        if cells and (cells["version"] == file_version(entry) if can_open else cells["bytes"] == entry.size):
            return Bag(entry.location, **{name: cells[name] for name in _HEADER_FIELDS})
        bag = Bag.read(entry) if can_open else None
        return bag and replace(bag, source_key=bag.source_key or owners.get(bag.digest))

    return {file: bag for file, bag in zip(files, folder.each(read, files), strict=True) if bag}
