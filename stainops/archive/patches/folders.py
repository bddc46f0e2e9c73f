"""Patches that come in folders, with no table.

`group_patches` makes their table from their paths, as `--group-patches` says. If the user has given neither
that nor a table, `refuse_unlisted_patches` keeps the patches from being processed as slides.
"""

import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from stainops.archive.cohort import cells
from stainops.archive.cohort.spreadsheet import Line
from stainops.archive.names import escape_path, path_fault
from stainops.archive.patches.table import Origin, PatchTable, parse_patches, sheet_of
from stainops.archive.sources import SlideSource
from stainops.archive.triage import triage
from stainops.digests import digest
from stainops.errors import (
    SetupError,
    StainopsError,
    counted,
)
from stainops.notices import notify
from stainops.storage import Location, concurrently

_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff")
_GROUP_NAMES = ("slide", "patient", "centre", "label")
_RANDOM_GROUPS = 20  # The default splits then get 14, 3 and 3. Another number would regroup every dataset.

MAX_PATCH_SIDE = 512
"""The greatest width and height, in pixels, of an image that is suspected to be a patch."""
MIN_SUSPECTED_PATCHES = 200
"""The number of such images from which an archive is taken to hold patches."""
_MAX_SMALL_BYTES = 9 * MAX_PATCH_SIDE**2  # This allows for uncompressed 16-bit RGBA and a header.
_SAMPLE_SIZE = 48


_Cells = dict[str, str | None]


class _Place(NamedTuple):
    """The path of a patch under SOURCE, divided into its split and its other folders."""

    path: str
    split: str | None
    folders: list[str]

    @property
    def folder(self) -> str | None:
        """The folder that holds the file, unless that is SOURCE or a split."""
        return self.folders[-1] if self.folders else None


def group_patches(how: str, source: Location) -> PatchTable:
    """Make the table of the image files under `source`, or raise `SetupError`.

    `how` is "folder", "random", or a regex that finds the slide in a file's path.
    """
    rule, paths = _rule(how, source), _image_paths(source)
    first_folders = {path.partition("/")[0] for path in paths if "/" in path}
    splits = {folder: cells.split(folder) for folder in first_folders if cells.names_a_split(folder)}
    if "train" not in splits.values():  # A lone "test" or "dev" may be a class or a centre.
        splits = {}

    def cells_of(path: str) -> _Cells:
        folders = path.split("/")[:-1]
        split = splits.get(folders[0]) if folders else None
        return {"patch": path, "split": split} | rule(_Place(path, split, folders[1:] if split else folders))

    # The cells are worked out twice, because those of a million files are too large to keep.
    fitting, unfit, columns = [], [], set()
    for path in paths:
        if (row := cells_of(path))["slide"]:
            fitting.append(path)
            columns |= {column for column, cell in row.items() if cell}
        else:
            unfit.append(path)
    if not fitting:
        raise SetupError(
            f"--group-patches {how} finds a slide in none of the {counted(unfit, 'images')} under {source}; "
            "correct the regex"
        )
    if unfit:
        notify(counted(unfit, "images", "[does|do] not fit --group-patches, and [is|are] left out"))
    if rule is _at_random:
        notify(
            "--group-patches random does not know the slides. A real patient's patches may therefore lie in "
            "several splits, which flatters a model's scores, and all patches of a group are normalised "
            "alike, not slide by slide"
        )
    origin = Origin(
        "--group-patches",
        fitting.__getitem__,
        conflict_advice="give --group-patches a regex that tells the two slides apart",
        split_advice="Move the files, or give --group-patches a regex that tells them apart",
    )
    lines = (Line(number, {**cells_of(path)}, {}) for number, path in enumerate(fitting))
    return parse_patches(sheet_of(sorted(columns), (), lines), source, origin)


def refuse_unlisted_patches(slides: Sequence[SlideSource]) -> None:
    """Raise if many of these slides look like patches, since each would get a profile of its own."""
    suspects = [slide for slide in slides if slide.size <= _MAX_SMALL_BYTES]
    if len(suspects) < MIN_SUSPECTED_PATCHES:
        return
    small = concurrently(_is_small, random.Random(0).sample(suspects, _SAMPLE_SIZE))
    if (count := len(suspects) * sum(small) // _SAMPLE_SIZE) >= MIN_SUSPECTED_PATCHES:
        raise SetupError(
            f"SOURCE holds {'' if all(small) else 'about '}{count:,} images of {MAX_PATCH_SIDE} px or less, "
            "which look like patches. A patch is too small to show its slide's stains, so give --patches "
            "TABLE, with the columns patch and slide (for Camelyon17-WILDS, its metadata.csv). Without a "
            "table, give --group-patches with a regex such as '(?P<slide>case_\\d+)' if the paths name the "
            "slides, with folder if each folder is a slide, or with random if the folders are classes and "
            "nothing tells the slide. If each image really is a slide of its own, give --small-slides. "
            "Nothing was written"
        )


def _image_paths(source: Location) -> list[str]:
    """Return the sorted paths of the images under SOURCE, but not hidden ones or those of a dataset."""
    files = list(filter(None, (entry.location.path_under(source) for entry in source.entries())))
    paths = sorted(path for path, _ in triage(files) if path.lower().endswith(_SUFFIXES))
    if misnamed := [escape_path(path) for path in paths if path_fault(path)]:
        notify(
            f"{counted(misnamed, 'images', '[is|are]')} left out, for a path that cannot be stored; rename "
            "such files"
        )
        paths = [path for path in paths if not path_fault(path)]
    if not paths:
        raise SetupError(f"there is no PNG, JPEG or TIFF file under {source}; give the folder of the patches")
    return paths


def _rule(how: str, source: Location) -> Callable[[_Place], _Cells]:
    """Return the function that gives a patch its slide, or None for that, and its other cells."""
    if how.lower() == "random":
        return _at_random
    if how.lower() == "folder":
        return lambda place: {"slide": "/".join(place.folders) or place.split or source.name}
    advice = (
        r"give folder, random, or a regex such as '(?P<slide>case_\d+)', "
        "which may also have the groups patient, centre and label"
    )
    try:
        regex = re.compile(how.replace("(?P<center>", "(?P<centre>"))
    except re.error as error:
        raise SetupError(f"--group-patches {how} is not a valid regex ({error}); {advice}") from None
    if "slide" not in regex.groupindex:
        raise SetupError(f"--group-patches {how} has no group named slide; {advice}")
    if unknown := [name for name in regex.groupindex if name not in _GROUP_NAMES]:
        raise SetupError(f"--group-patches {how} has the unknown group {unknown[0]}; {advice}")
    return partial(_by_regex, regex)


def _by_regex(regex: re.Pattern[str], place: _Place) -> _Cells:
    match = regex.search(place.path)
    if not match or cells.is_blank(cells.text(match["slide"]), "name"):
        return {"slide": None}
    return {"label": place.folder} | match.groupdict()


def _at_random(place: _Place) -> _Cells:
    """Deal a patch into a group by its path, whatever its class.

    A profile fitted on one class would carry that class's colours, and so leak the label or erase it.
    """
    above, number = place.folders[:-1], int(digest(place.path), 16) % _RANDOM_GROUPS
    name = f"{place.split}-group-{number:02}" if place.split else f"group-{number:02}"
    group = "/".join([*above, name])
    return {"slide": group, "patient": group, "centre": above[-1] if above else None, "label": place.folder}


def _is_small(source: SlideSource) -> bool:
    try:
        slide = source.open()
    except StainopsError:  # The run will report this slide as failed.
        return False
    return max(slide.width, slide.height) <= MAX_PATCH_SIDE
