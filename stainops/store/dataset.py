"""A dataset on storage: its manifest (dataset.json), and access to each slide's record, plan and source.

`Dataset` is the handle that commands and tasks share. It knows where a slide's outputs are, and reads and
writes the small files that describe them. The paths of the ledger come from `store.ledger`.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
from pydantic import ValidationError, model_validator

from stainops.archive.patches.source import PatchSource
from stainops.archive.sources import SlideSource
from stainops.errors import DamagedError, SetupError, StorageError
from stainops.formats.slide import Slide
from stainops.models import Frozen
from stainops.settings import Recipe
from stainops.stains.colour_map import ColourMap
from stainops.stains.profile import StainProfile
from stainops.storage import Location
from stainops.storage.parquet import open_parquet
from stainops.store import upgrades
from stainops.store.lease import latest_lease
from stainops.store.ledger import PLAN, Ledger
from stainops.store.records import Plan, Record, slide_group

FORMAT_VERSION = 3
TIFF_FOLDERS = ("tiff", "held")
"""The folders of the usable slides' TIFFs, and of the others'."""
FORGOTTEN = "forgotten"
"""The `reference_origin` once `stainops forget` has removed the reference slide. Its profile stays."""


class Manifest(Frozen):
    """The content of dataset.json: the settings and reference that every slide was made with."""

    format_version: int = FORMAT_VERSION
    settings: Recipe
    reference: StainProfile
    reference_origin: str
    """Where the reference came from: "NAME (built-in)", a slide's ID, or a URL and its version."""
    prior: StainProfile | None = None
    """The profile that the Bayesian methods start from, if one was loaded from a file."""
    small_slides: bool = False
    """Whether a run was given --small-slides, so that small images count as slides and not patches."""
    patches: str | None = None
    """The URL of the table that was last given as --patches."""
    group_patches: str | None = None
    """The rule that was last given as --group-patches. Either of the two options replaces the other."""
    half_levels: bool = True
    """Whether --mpp may read a source's tiles at half size. An upgrade does not change this."""

    _upgraded = model_validator(mode="before")(staticmethod(upgrades.decoding))

    @classmethod
    def read(cls, root: Location) -> Self | None:
        """Return the manifest of the dataset at `root`, or None if it has no dataset.json.

        Raises `SetupError` if the file is damaged, or was written by a newer release.
        """
        if (content := (root / "dataset.json").read_if_present()) is None:
            return None
        newer = "was written by a newer release of stainops; upgrade stainops"
        try:
            fields = json.loads(content)
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise SetupError(f"{root} has format version {version}, and {newer}")
            return cls.model_validate(upgrades.manifest(fields))
        except (ValueError, KeyError, TypeError) as error:
            problems = error.errors() if isinstance(error, ValidationError) else []
            if problems and all(map(_is_unknown_setting, problems)):
                setting = ".".join(map(str, problems[0]["loc"]))
                raise SetupError(f"{root} has an unknown {setting}, so it {newer}") from None
            raise SetupError(f"{root}/dataset.json is damaged, or was not written by stainops") from None

    def colour_map(self, profile: StainProfile) -> ColourMap:
        """Return the map from the colours of a slide with this profile to those of the reference."""
        return ColourMap(profile, self.reference, self.settings.match)


@dataclass(frozen=True)
class Dataset:
    """A handle on a dataset. It is small and picklable, so that it can be sent to every task."""

    root: Location
    manifest: Manifest
    lease: int | None = None
    """The number of the lease that the writing run holds, or None for a reader."""
    temporary: Location | None = None
    """The temporary folder that takes a slide's images while they are written to replace older ones."""

    @classmethod
    def open(cls, url: str | os.PathLike[str]) -> Self:
        """Open the dataset at a path or URL. Raises `SetupError` if there is none."""
        root = Location.parse(url, "dest")
        try:
            manifest = Manifest.read(root)
        except StorageError as error:
            raise SetupError(str(error)) from None
        if manifest is None:
            raise SetupError(f"{root} is not a stainops dataset: it has no dataset.json")
        return cls(root, manifest)

    def with_manifest(self, manifest: Manifest) -> Self:
        """Write `manifest` to dataset.json, and return a handle that has it."""
        (self.root / "dataset.json").write(manifest.model_dump_json(indent=2).encode())
        return replace(self, manifest=manifest)

    def folder(self, slide_id: str) -> Location:
        """Return a slide's .zarr folder, which holds its record and its OME-Zarr images."""
        return self.temporary / "slide.zarr" if self.temporary else self.root / f"slides/{slide_id}.zarr"

    def tiffs(self, slide_id: str) -> tuple[Location, Location]:
        """Return the two places of a slide's TIFF: where it belongs if the slide is usable, and if not."""
        if self.temporary:
            return self.temporary / "slide.tif", self.temporary / "held.tif"
        usable, held = (self.root / f"{folder}/{slide_id}.tif" for folder in TIFF_FOLDERS)
        return usable, held

    def for_replacement(self, slide_id: str) -> Self:
        """Return a handle that puts a slide's images in a temporary folder, so that its older ones stay."""
        return replace(self, temporary=self.ledger.replacement(slide_id))

    def in_place(self) -> Self:
        """Return a handle that puts images in their final place. This undoes `for_replacement`."""
        return replace(self, temporary=None)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.root)

    def require_lease(self) -> None:
        """Raise `StorageError` unless this worker's run still holds the lease. Call it before a write."""
        if self.lease is None or (number := latest_lease(self.root)) == self.lease:
            return
        if number:
            raise StorageError(f"another run has taken over {self.root}")
        raise StorageError(
            f"a node of the cluster cannot see {self.root}; use object storage or a shared mount"
        )

    def record_file(self, slide_id: str) -> Location:
        return self.folder(slide_id) / "zarr.json"

    def record(self, slide_id: str) -> Record | None:
        """Return a slide's record, or None if the slide is unfinished or its record is unreadable."""
        with suppress(ValueError, KeyError, TypeError):
            content = self.record_file(slide_id).read_if_present() or b""
            fields = json.loads(content)["attributes"]["stainops"]
            return Record.model_validate(upgrades.record(fields, self.manifest.settings.outputs))
        return None

    def write_record(self, record: Record) -> None:
        document = slide_group(record)
        self.record_file(record.slide_id).write(json.dumps(document, indent=2).encode())

    def plan(self, key: str) -> Plan | None:
        """Return the stored plan of the slide with this key, or None if it is missing or damaged."""
        return _read_plan(self.ledger.plan(key))

    def write_plan(self, plan: Plan) -> None:
        self.ledger.plan(plan.record.key).write(plan.model_dump_json().encode())

    def plan_under_way(self, slide_id: str) -> Plan | None:
        """Return the plan of an unfinished attempt to write a slide, or None if there is none."""
        return _read_plan(self.ledger.plan_under_way(slide_id))

    def unfinished_records(self) -> list[Record]:
        """Return the planned records of the slides that a run began to write and did not finish."""
        files = (entry.location for entry in self.ledger.attempts.entries())
        plans = self.root.each(_read_plan, [file for file in files if file.name == PLAN])
        return [plan.record for plan in plans if plan]

    def write_plan_under_way(self, plan: Plan) -> None:
        self.ledger.plan_under_way(plan.record.slide_id).write(plan.model_dump_json().encode())

    def finished_plan(self, slide_id: str) -> Plan:
        """Return the plan of a finished slide, with its current record. Readers of pixels start here.

        Raises `SetupError` if the slide is unfinished or rejected, and `DamagedError` if its plan is lost.
        """
        record = self.record(slide_id)
        if record is None:
            raise SetupError(f"{self.root} has no finished slide {slide_id!r}; see `stainops status`")
        if record.status == "rejected":
            raise SetupError(f"{slide_id} was rejected, so it has no pixels: {record.reason}")
        if (plan := self.plan(record.key)) is None:
            raise DamagedError(f"{slide_id} has lost its plan; run `stainops verify --repair`")
        return Plan(record=record, kept=plan.kept)

    def source(self, record: Record) -> SlideSource:
        """Return the files that a slide was made from.

        If they have changed, `UnreadableError` is raised, either now or when their pixels are read.
        """
        if (file_list := self.file_list(record)) is None:
            return SlideSource(record.slide_id, record.unchanged_source())
        root = Location.parse(record.root)
        return PatchSource(record.slide_id, file_list=file_list, root=root, mosaic=record.mosaic)

    def open_source(self, record: Record) -> Slide:
        """Open the source of a slide, at the scale that its cohort table gave, if any."""
        return self.source(record).open(record.table_mpp)

    def file_list(self, record: Record) -> bytes | None:
        """Return the list of a slide's patches as Parquet, or None for a whole slide.

        Patches are too many to name in a record, so the ledger lists them. Raises `DamagedError` if that list
        is lost or damaged.
        """
        if record.source_files:
            return None
        content = self.ledger.file_list(record.key).read_if_present() or b""
        try:
            open_parquet(content).read(use_threads=False)
        except (pa.ArrowException, OSError):
            raise DamagedError(
                "the list of its patches is lost or damaged; `stainops run` restores it"
            ) from None
        return content

    def write_file_list(self, key: str, source: SlideSource) -> None:
        """Store a slide's list of patches, if it has one and the ledger does not already hold it."""
        if source.file_list and (file := self.ledger.file_list(key)).read_if_present() != source.file_list:
            file.write(source.file_list)


def _is_unknown_setting(problem: Mapping[str, Any]) -> bool:
    """Return whether a validation error could come from a setting or value that a newer release added."""
    is_new_value = problem["type"] == "literal_error" or problem["loc"] == ("settings", "outputs")
    return problem["type"] == "extra_forbidden" or is_new_value


def _read_plan(file: Location) -> Plan | None:
    with suppress(ValidationError):
        return Plan.model_validate_json(file.read_if_present() or b"")
    return None
