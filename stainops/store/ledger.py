"""Where a dataset keeps its bookkeeping. No other module spells a path under DEST/ledger."""

from dataclasses import dataclass

from stainops.digests import digest
from stainops.settings import LEDGER_FOLDER
from stainops.storage import Location

PLAN = "plan.json"

# These files lie in a slide's folder, `Ledger.slide`.
MASKS = "masks.png"
THUMBNAIL = "thumbnail.jpg"
"""The whole slide as it was scanned."""
NORMALIZED = "normalized.jpg"
"""The whole slide, normalised. A slide from an early release may lack it."""
OVERLAY = "overlay.png"
"""The masks on a transparent ground, to lay over either picture. It may be missing too."""
EXAMPLE = "example.jpg"
"""Up to four tiles at full resolution: as scanned in the left half, and normalised in the right half."""


@dataclass(frozen=True)
class Ledger:
    """The paths in the ledger of the dataset at `root`. Nothing here reads or writes."""

    root: Location

    def _at(self, path: str) -> Location:
        return self.root / f"{LEDGER_FOLDER}/{path}"

    @property
    def leases(self) -> Location:
        return self._at("lease")

    @property
    def pending(self) -> Location:
        """The IDs of the slides whose records may be newer than slides.parquet."""
        return self._at("unsettled.json")

    @property
    def failures(self) -> Location:
        return self._at("failures.json")

    @property
    def recognised(self) -> Location:
        """The formats of the source files that had to be read to be recognised."""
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
        """A slide's folder. It lies outside the slide's .zarr, where zarr would take it for a member."""
        return self._at(f"slides/{_file_name(key)}")

    def plan(self, key: str) -> Location:
        return self.slide(key) / PLAN

    def file_list(self, key: str) -> Location:
        return self.slide(key) / "patches.parquet"

    @property
    def attempts(self) -> Location:
        return self._at("attempts")

    def attempt(self, slide_id: str) -> Location:
        """The folder of a slide that is being written. It is deleted when the slide is complete."""
        return self._at(f"attempts/{_file_name(slide_id)}")

    def plan_under_way(self, slide_id: str) -> Location:
        return self.attempt(slide_id) / PLAN

    def receipts(self, slide_id: str) -> Location:
        """The folder that gets a file for each block of a slide once the block is written."""
        return self.attempt(slide_id) / "receipts"

    def replacement(self, slide_id: str) -> Location:
        """The folder in which a slide's new images wait while its earlier ones are still in place."""
        return self.attempt(slide_id) / "aside"

    @property
    def tiles(self) -> Location:
        """The folder of what one tile index keeps for the next. `stainops tiles` takes its lease on it."""
        return self._at("tiles")

    @property
    def splits(self) -> Location:
        return self.tiles / "splits.json"

    def focus(self, key: str) -> Location:
        """A slide's measured sharpness. It lies outside the slide's folder, which a run may be erasing."""
        return self.tiles / f"focus/{_file_name(key)}"

    def features(self, name: str) -> Location:
        """The folder on which `stainops embed` takes its lease for one set of features."""
        return self._at(f"features/{name}")


def _file_name(text: str) -> str:
    return digest(text, "sha256")[:24]
