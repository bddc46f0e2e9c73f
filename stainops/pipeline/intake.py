"""What SOURCE and its tables hold, before any of it is compared with the dataset."""

import json
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass

from stainops.archive.cohort import CohortTable, read_tables
from stainops.archive.listing import ListedSlide, list_slides
from stainops.archive.patch_listing import list_patches
from stainops.archive.patch_table import read_patch_table
from stainops.settings import Settings
from stainops.storage import Location


@dataclass(frozen=True)
class Archive:
    """What is known of SOURCE without a look at DEST's slides."""

    source: Location
    slides: list[ListedSlide]
    tables: list[CohortTable]
    memo: bytes | None
    """What was learnt from files' contents, if it is worth saving for the next run."""


def memo_file(dest: Location) -> Location:
    return dest / "ledger/recognised.json"


def list_archive(source: Location, dest: Location, settings: Settings) -> Archive:
    """List the slides and read the cohort tables. Writes nothing."""
    tables = read_tables(settings.table)
    if settings.patches:
        table = read_patch_table(Location.parse(settings.patches), source)
        return Archive(source, list_patches(source, table.patches), [table.slides, *tables], None)
    saved = {}
    with suppress(ValueError):  # it only saves time
        saved = json.loads(memo_file(dest).read_if_present() or b"{}")
    memo = deepcopy(saved)
    slides = list_slides(source, exclude=dest, memo=memo)
    return Archive(source, slides, tables, None if memo == saved else json.dumps(memo).encode())
