"""`stainops share`: choose the bags, name their slides, and write them for another tool.

All is planned and checked, and the key of any pseudonyms is saved, before OUT changes. The tables are written
after the bags, so no tool can train on a share that is incomplete.
"""

import math
import os
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa

from stainops.errors import SetupError, UnreadableError, counted, quote_first
from stainops.features.encoders.finding import require_extra
from stainops.features.encoders.presets import Preset, find_preset
from stainops.features.share.cohort import Cohort, Image, SharedSlide
from stainops.features.share.folder import OutFolder
from stainops.features.share.names import flat_names
from stainops.features.share.options import ShareOptions, ToolName
from stainops.features.share.pseudonyms import edit_key
from stainops.features.share.tools import TOOLS, Tool
from stainops.notices import Counting, collect_notices, notify
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import current_rows
from stainops.store.records import Record
from stainops.tiles.bags.files import Coordinates
from stainops.tiles.bags.folders import feature_folders
from stainops.tiles.bags.recipe import FeatureRecipe
from stainops.tiles.bags.states import indexed_slides
from stainops.tiles.index import SCHEMA, CurrentSlides, IndexReader
from stainops.training.bag_dataset import BagDataset
from stainops.training.selection import TileFilter

_SLIDE_SIZE = ("level0_width", "level0_height")  # These attributes would tell one slide from all others.


@dataclass
class ShareResult:
    """What `share` wrote, and for which tool."""

    out: Location
    tool: str
    slides: int = 0
    """The number of slides whose bags were written."""
    failures: dict[str, str] = field(default_factory=dict)
    """The reason for each slide that the tool cannot take, by slide ID."""
    notices: list[str] = field(default_factory=list)
    pairing: str = ""
    """In words, the slides whose coordinates the bags have."""

    @property
    def headline(self) -> str:
        """The count, the pairing and the folder in one line, as the command prints them."""
        return f"{counted(self.slides, 'slides')} for {self.tool}: {self.out} (coordinates of {self.pairing})"


class _Entry(NamedTuple):
    """A served bag, and what OUT is to say of it."""

    number: int
    """The bag's position in the `BagDataset`."""
    coordinates: Coordinates
    slide: SharedSlide

    @property
    def record(self) -> Record:
        return self.coordinates.record


def share(
    dest: str | os.PathLike[str],
    out: str | os.PathLike[str],
    tool: ToolName,
    *,
    progress: Counting | None = None,
    **values: Any,
) -> ShareResult:
    """Write a folder of features as TRIDENT, STAMP or CLAM reads it, as `stainops share` does.

    `out` gets the bags that a `BagDataset` serves, in one flat folder, with the tool's tables and split
    files. They replace those of an earlier call, and no other file is touched. See docs/sharing.md.

    Args:
        dest: The path or URL of a dataset that has features.
        out: The path or URL of a folder outside the dataset.
        tool: "trident", "stamp" or "clam".
        progress: A function that is called with the number of bags written so far, and their total.
        **values: The command's options: `features`, `slides` and `pseudonyms`.

    Returns:
        The number of `slides` that were written, and the `notices` that deserve a look. A slide that the tool
        cannot take raises no error: `failures` gives the reason for each, by slide ID.

    Raises:
        SetupError: An option or the key is invalid, the features are missing or out of date, or `out` lies in
            the dataset or has other files in the way.

    Example:
        >>> _ = stainops.write_tiles("demo", size=56, stride=512)  # A few small tiles keep this quick.
        >>> _ = stainops.embed("demo", "facebook/dinov2-small", engine="inline")
        >>> result = stainops.share("demo", "for-clam", "clam", pseudonyms="key.csv")
        >>> result.slides, result.failures
        (12, {})
    """
    if not (kind := TOOLS.get(tool)):
        raise SetupError(f"the tool must be one of {', '.join(TOOLS)}, and not {tool!r}")
    options, dataset = ShareOptions.checked(**values), Dataset.open(dest)
    require_extra(*kind.modules)
    result = ShareResult(root := Location.parse(out, "dest"), kind.title)
    key_file = _check_places(dataset.root, root, options.pseudonyms)
    name = options.features or _only_features(dataset.root)
    with collect_notices() as result.notices:
        bags = BagDataset(dest, name)
        on_tiffs = options.slides == "tiff" if options.slides else bags.recipe.pixels == "tiff"
        result.pairing = "the slides in DEST/tiff" if on_tiffs else "the source slides"
        entries = _served(dataset, bags, on_tiffs)
        layout = kind(name, _preset_of(bags.recipe), _tiling_name(entries))
        entries = _acceptable(entries, layout, result.failures)
        about = {"tool": tool, "features": name, "preset": layout.preset and layout.preset.name}
        about |= {"pixels": bags.recipe.pixels, "coordinates": result.pairing}

        links: dict[str, Location] = {}
        if key_file:
            entries = _with_pseudonyms(entries, key_file)
        else:
            entries, links = _with_file_names(entries, dataset, root, layout, on_tiffs)
        entries.sort(key=lambda entry: entry.slide.name)
        cohort = Cohort([entry.slide for entry in entries])
        tables = layout.tables(cohort) | {"slides.csv": cohort.overview()}
        bag_paths = [path for slide in cohort.slides for path in layout.bag_paths(slide.name)]
        folder = OutFolder(root, [*bag_paths, *links, *tables], about)
        if folder.others and (folder.was_shared or key_file):
            notify(
                f"{root} has {counted(folder.others, 'other files', 'that [stays|stay]')}; delete any that "
                "were made from other slides or splits, or that name a slide"
            )

    folder.clear()
    for number, coordinates, slide in entries:
        coords, attributes = layout.corners(coordinates)
        attributes = {k: v for k, v in attributes.items() if not (key_file and k in _SLIDE_SIZE)}
        attributes |= {"name": slide.name} if "name" in attributes else {}
        files = [root / path for path in layout.bag_paths(slide.name)]
        layout.write_bag(files, bags[number][0], (coords, attributes))
        result.slides += 1
        if progress:
            progress(result.slides, len(entries))
    for path, target in links.items():
        folder.link(path, target)
    for path, content in tables.items():
        (root / path).write(content)
    folder.finish()
    return result


def _is_within(place: Location, folder: Location) -> bool:
    """Return whether a place is a folder or lies under it, once symbolic links are followed."""
    return (place.resolved / "_").path_under(folder.resolved) is not None


def _check_places(dest: Location, out: Location, key: str | None) -> Location | None:
    """Raise if OUT or the key is in an unsafe place, and return the key's location."""
    if _is_within(out, dest) or _is_within(dest, out):
        raise SetupError(f"{out} and {dest} lie one in the other; give an OUT outside the dataset")
    if key is None:
        return None
    if not key or not (file := Location.parse(key)).is_local:
        raise SetupError("--pseudonyms needs a local file for the key, so that only you can read it")
    if _is_within(file, out) or _is_within(out, file) or _is_within(file, dest):
        raise SetupError(f"the key {file} must be a file outside OUT and DEST, which others may be given")
    return file


def _only_features(root: Location) -> str:
    """Return the name of a dataset's one folder of features, or raise if it has none or several."""
    names = sorted(folder.name for folder in feature_folders(root))
    if not names:
        raise SetupError(f"{root} has no features; `stainops embed` writes them")
    if len(names) > 1:
        raise SetupError(f"choose the --features to share: {quote_first(names, 10)}")
    return names[0]


def _preset_of(recipe: FeatureRecipe) -> Preset | None:
    """Return the preset that made a folder's features, if one did."""
    return find_preset(recipe.used.preset) if recipe.used and recipe.used.preset else None


def _served(dataset: Dataset, bags: BagDataset, on_tiffs: bool) -> list[_Entry]:
    """Return an entry for each bag, named by its slide's ID."""
    index = IndexReader(dataset.root / bags.recipe.index)
    indexed = [slide for slide in indexed_slides(index, CurrentSlides(dataset)) if not slide.fault]
    cells = {slide.row.key: slide.cells for slide in indexed if slide.row and slide.row.usable}
    slides = [bags.slide(number) for number in range(len(bags))]
    unknown = [row["slide_id"] for row in cells.values() if row["value"] is None]
    if 0 < len(unknown) < len(cells):
        notify(f"{counted(unknown, 'slides', '[is|are] left out: [its|their]')} target is unknown")
    if not any(slide.split for slide in slides):
        notify("no slide has a split; run `stainops tiles` with --table or --patient-from to draw them")

    table = pa.Table.from_pylist([cells[slide.key] for slide in slides], SCHEMA)
    folds = range(max((row["fold"] + 1 for row in cells.values() if row["fold"] is not None), default=0))
    by_fold = [TileFilter(split="test", fold=fold).resplit(table)["split"].to_pylist() for fold in folds]
    records = dataset.root.each(dataset.record, [slide.slide_id for slide in slides])
    entries = []
    for number, (slide, record) in enumerate(zip(slides, records, strict=True)):
        if not record or record.key != slide.key:
            raise SetupError(f"{slide.slide_id} has changed just now; run the command again")
        if on_tiffs and "tiff" not in record.outputs and not record.mosaic:
            raise SetupError(
                f"{slide.slide_id} has no TIFF; give --slides source, or add tiff to the --outputs of a run"
            )
        # A TIFF's level 0 is the stored one.
        scaled = record.replace(downsample=1) if on_tiffs else record
        shared = SharedSlide(
            name=slide.slide_id,
            patient=slide.patient,
            centre=slide.centre,
            label=slide.label,
            value=slide.value,
            event=slide.event,
            split=slide.split,
            fold_splits=tuple(splits[number] for splits in by_fold),
        )
        entries.append(
            _Entry(number, Coordinates(scaled, bags.positions(number), bags.recipe.overlap), shared)
        )
    return entries


def _tiling_name(entries: Sequence[_Entry]) -> str:
    """Return a name such as 20x_256px_0px_overlap, with the nominal magnification of the typical tile."""
    tiles = [entry.coordinates for entry in entries]
    scales = [c.record.mpp * c.positions.span / c.positions.size for c in tiles if c.record.mpp]
    magnification = 10 / 2 ** round(math.log2(statistics.median(scales))) if scales else 1
    return f"{magnification:g}x_{tiles[0].positions.size}px_{tiles[0].overlap}px_overlap"


def _acceptable(entries: Iterable[_Entry], layout: Tool, failures: dict[str, str]) -> list[_Entry]:
    """Return the entries whose coordinates the tool can take, and add the others to `failures`."""
    accepted = []
    for entry in entries:
        try:
            layout.corners(entry.coordinates)
        except UnreadableError as error:
            failures[entry.record.slide_id] = str(error)
        else:
            accepted.append(entry)
    if not accepted:
        slide_id, reason = next(iter(failures.items()))
        raise SetupError(f"no slide can be shared; for {slide_id}, {reason}")
    return accepted


def _with_pseudonyms(entries: Iterable[_Entry], key_file: Location) -> list[_Entry]:
    """Return the entries under pseudonyms, once those are saved. A centre may be a patient's folder."""
    renamed = []
    with edit_key(key_file) as key:
        for entry in entries:
            slide = replace(
                entry.slide,
                name=key.pseudonym("slide", entry.record.slide_id, entry.record.source_key),
                patient=entry.slide.patient and key.pseudonym("patient", entry.slide.patient),
                centre=key.pseudonym("centre", entry.slide.centre),
            )
            renamed.append(entry._replace(slide=slide))
    return renamed


def _with_file_names(
    entries: Sequence[_Entry], dataset: Dataset, out: Location, layout: Tool, on_tiffs: bool
) -> tuple[list[_Entry], dict[str, Location]]:
    """Return the entries under flat names and with their slides' files, and the links that pair the two."""
    can_link = out.is_local and (dataset.root.is_local or not on_tiffs)
    suffix = ".tif" if on_tiffs and layout.opens_slides and not can_link else ""
    # Held slides count too, so that no name passes to another patient's slide when one is held or kept.
    rivals = [row for row in current_rows(dataset) if row.has_output and not row.duplicate_of]
    slides = [*(row for row in rivals if not row.superseded), *(entry.record for entry in entries)]
    names = flat_names({s.slide_id: s.path + suffix for s in slides}, has_extension=layout.opens_slides)

    named, links, unpaired = [], {}, []
    for entry in entries:
        record, name, image = entry.record, names[entry.record.slide_id], None
        if not record.mosaic:
            file = dataset.tiffs(record.slide_id)[0] if on_tiffs else Location.parse(record.source)
            path, paired = PurePosixPath(file.name), None
            is_there = layout.opens_slides and file.is_local and not record.superseded and file.entry()
            if is_there and path.stem == name:
                paired = file.path
            # A slide of several files is not found through a link to one of them.
            elif is_there and can_link and (on_tiffs or len(record.source_files) == 1):
                links[paired := f"slides/{name}{path.suffix}"] = file
            elif layout.opens_slides:
                unpaired.append(record.slide_id)
            image = Image(file.url, paired, record.mpp and record.mpp / record.downsample)
        named.append(entry._replace(slide=replace(entry.slide, name=name, image=image)))

    if links and any(_is_within(out, Location.parse(root)) for root in {e.record.root for e in entries}):
        raise SetupError(f"a run would take the links in {out} for new slides; give an OUT outside SOURCE")
    if unpaired:
        notify(
            f"{counted(unpaired, 'slides', '[is|are]')} not listed for {layout.title} to open, since no "
            "local file has the bag's name; copy each `file` of slides.csv to one with its `name`, or "
            "change --slides"
        )
    return named, links
