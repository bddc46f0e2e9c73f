"""A dataset: its dataset.json, and where everything else lies in it.

Back from a record to its source. Patches are too many for a record, so the ledger lists them.
"""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa
from pydantic import ValidationError

from stainops.archive.patches import PatchSource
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

FORMAT_VERSION = 2


class Manifest(Frozen):
    """dataset.json: what every slide of the dataset was made with."""

    format_version: int = FORMAT_VERSION
    settings: Recipe
    reference: StainProfile
    reference_origin: str
    """Where the reference came from: "built-in", a slide's ID, or a URL and its version."""
    prior: StainProfile | None = None
    small_slides: bool = False
    """Whether a run was told that SOURCE's small images are slides, and not patches."""

    @classmethod
    def read(cls, root: Location) -> Self | None:
        if (content := (root / "dataset.json").read_if_present()) is None:
            return None
        newer = "was written by a newer release of stainops; upgrade stainops"
        try:
            fields = json.loads(content)
            if (version := fields["format_version"]) > FORMAT_VERSION:
                raise SetupError(f"{root} has format version {version}, and {newer}")
            return cls.model_validate(upgrades.manifest(fields))
        except (ValueError, KeyError, TypeError) as error:
            faults = error.errors() if isinstance(error, ValidationError) else []
            if faults and all(map(_is_unknown_setting, faults)):
                setting = ".".join(map(str, faults[0]["loc"]))
                raise SetupError(f"{root} has an unknown {setting}, so it {newer}") from None
            raise SetupError(f"{root}/dataset.json is damaged, or was not written by stainops") from None

    def colour_map(self, profile: StainProfile) -> ColourMap:
        return ColourMap(profile, self.reference, self.settings.match)


@dataclass(frozen=True)
class Dataset:
    """Small and picklable, so that a task can carry it."""

    root: Location
    manifest: Manifest
    lease: int | None = None
    """The number of the lease under which a run writes."""
    detour: Location | None = None
    """Where images lie instead of under `root`, while a replacement is written."""

    @classmethod
    def open(cls, url: str | os.PathLike[str]) -> Self:
        root = Location.parse(url, "dest")
        try:
            manifest = Manifest.read(root)
        except StorageError as error:
            raise SetupError(str(error)) from None
        if manifest is None:
            raise SetupError(f"{root} is not a stainops dataset: it has no dataset.json")
        return cls(root, manifest)

    def with_manifest(self, manifest: Manifest) -> Self:
        """Write dataset.json."""
        (self.root / "dataset.json").write(manifest.model_dump_json(indent=2).encode())
        return replace(self, manifest=manifest)

    def folder(self, slide_id: str) -> Location:
        return self.detour / "slide.zarr" if self.detour else self.root / f"slides/{slide_id}.zarr"

    def tiff(self, slide_id: str) -> Location:
        return self.detour / "slide.tif" if self.detour else self.root / f"tiff/{slide_id}.tif"

    def aside(self, slide_id: str) -> Self:
        """This dataset, for writing a slide's images while its earlier ones stay."""
        return replace(self, detour=self.ledger.replacement(slide_id))

    def in_place(self) -> Self:
        return replace(self, detour=None)

    @property
    def ledger(self) -> Ledger:
        return Ledger(self.root)

    def fence(self) -> None:
        """Call just before writing. Raises unless this worker's run still holds the lease."""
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
        """None unless the slide is complete."""
        with suppress(ValueError, KeyError, TypeError):  # a record that cannot be read marks nothing
            content = self.record_file(slide_id).read_if_present() or b""
            fields = json.loads(content)["attributes"]["stainops"]
            return Record.model_validate(upgrades.record(fields, self.manifest.settings.outputs))
        return None

    def write_record(self, record: Record) -> None:
        document = slide_group(record)
        self.record_file(record.slide_id).write(json.dumps(document, indent=2).encode())

    def plan(self, key: str) -> Plan | None:
        return _read_plan(self.ledger.plan(key))

    def write_plan(self, plan: Plan) -> None:
        self.ledger.plan(plan.record.key).write(plan.model_dump_json().encode())

    def plan_under_way(self, slide_id: str) -> Plan | None:
        return _read_plan(self.ledger.plan_under_way(slide_id))

    def under_way(self) -> list[Record]:
        """The planned records of the slides that some run began and did not finish."""
        files = (entry.location for entry in self.ledger.attempts.entries())
        plans = self.root.each(_read_plan, [file for file in files if file.name == PLAN])
        return [plan.record for plan in plans if plan]

    def write_plan_under_way(self, plan: Plan) -> None:
        self.ledger.plan_under_way(plan.record.slide_id).write(plan.model_dump_json().encode())

    def finished(self, slide_id: str) -> Plan:
        """The plan of a slide that is done, with its record as it stands. Every reader starts here."""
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
        root = Location.parse(record.source.removesuffix(record.slide_id))
        return PatchSource(record.slide_id, file_list=file_list, root=root, mosaic=record.mosaic)

    def open_source(self, record: Record) -> Slide:
        return self.source(record).open(record.table_mpp)

    def file_list(self, record: Record) -> bytes | None:
        """Return the `file_list` of a slide's source, or None if its record names its files itself."""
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
        """Store a source's `file_list`, if it has one and the ledger does not hold the same already."""
        if source.file_list and (file := self.ledger.file_list(key)).read_if_present() != source.file_list:
            file.write(source.file_list)


def _is_unknown_setting(fault: Mapping[str, Any]) -> bool:
    is_new_value = fault["type"] == "literal_error" or fault["loc"] == ("settings", "outputs")
    return fault["type"] == "extra_forbidden" or is_new_value


def _read_plan(file: Location) -> Plan | None:
    with suppress(ValidationError):
        return Plan.model_validate_json(file.read_if_present() or b"")
    return None
