"""Where a dataset keeps its bookkeeping. No other module spells a path under DEST/ledger."""

from dataclasses import dataclass

from stainops.digests import digest
from stainops.settings import LEDGER_FOLDER
from stainops.storage import Location

PLAN = "plan.json"

# These files are in a slide's folder, `Ledger.slide`.
MASKS = "masks.png"
THUMBNAIL = "thumbnail.jpg"
"""The file name of the picture of the whole slide as it was scanned."""
NORMALIZED = "normalized.jpg"
"""The file name of the picture of the whole slide, normalised. Older datasets may lack this file."""
OVERLAY = "overlay.png"
"""The file name of the masks on a transparent background, to lay over either picture. It may be absent."""
EXAMPLE = "example.jpg"
"""The file name of up to four crops at full resolution: as scanned on the left, normalised on the right."""


@dataclass(frozen=True)
class Ledger:
    """The paths in the ledger of the dataset at `root`. Nothing here reads or writes."""

    root: Location

    def _at(self, path: str) -> Location:
        return self.root / f"{LEDGER_FOLDER}/{path}"

    @property
    def leases(self) -> Location:
        """The folder of the numbered lease files."""
        return self._at("lease")

    @property
    def pending(self) -> Location:
        """The file that lists the slides whose records may be newer than slides.parquet."""
        return self._at("unsettled.json")

    @property
    def failures(self) -> Location:
        """The file that lists the slides that failed, each with its reason."""
        return self._at("failures.json")

    @property
    def recognised(self) -> Location:
        """The file that caches the formats of the source files that had to be read to be recognised."""
        return self._at("recognised.json")

    @property
    def moves(self) -> Location:
        """The folder of journals, each of which lists outputs that are being moved."""
        return self._at("moves")

    @property
    def outlines(self) -> Location:
        """The folder of the masks that people have edited. Each file is named after its digest."""
        return self._at("outlines")

    @property
    def slides(self) -> Location:
        return self._at("slides")

    def slide(self, key: str) -> Location:
        """Return a slide's ledger folder. It is outside the .zarr, where zarr would take it for a member."""
        return self._at(f"slides/{_file_name(key)}")

    def plan(self, key: str) -> Location:
        return self.slide(key) / PLAN

    def file_list(self, key: str) -> Location:
        """Return the file that lists the patches of a slide."""
        return self.slide(key) / "patches.parquet"

    @property
    def attempts(self) -> Location:
        return self._at("attempts")

    def attempt(self, slide_id: str) -> Location:
        """Return the temporary folder of a slide that is being written. It is deleted on completion."""
        return self._at(f"attempts/{_file_name(slide_id)}")

    def plan_under_way(self, slide_id: str) -> Location:
        return self.attempt(slide_id) / PLAN

    def receipts(self, slide_id: str) -> Location:
        """Return the folder that gets a file for each block of a slide once that block is written."""
        return self.attempt(slide_id) / "receipts"

    def replacement(self, slide_id: str) -> Location:
        """Return the folder that holds a slide's new images while its earlier ones are still in place."""
        return self.attempt(slide_id) / "aside"

    @property
    def tiles(self) -> Location:
        """The folder of what one tile index saves for the next. `stainops tiles` takes its lease on it."""
        return self._at("tiles")

    @property
    def splits(self) -> Location:
        """The file of the splits that earlier tile indexes assigned."""
        return self.tiles / "splits.json"

    def focus(self, key: str) -> Location:
        """Return the file that caches a slide's sharpness.

        It is outside the slide's folder, which a run may be erasing.
        """
        return self.tiles / f"focus/{_file_name(key)}"

    @property
    def bag_tables(self) -> Location:
        """The folder on which a command takes a short lease to move or delete bags, or write their tables."""
        return self._at("bag-tables")

    def features(self, name: str) -> Location:
        """Return the folder on which `stainops embed` takes its lease for one set of features."""
        return self._at(f"features/{name}")


def _file_name(text: str) -> str:
    return digest(text, "sha256")[:24]
