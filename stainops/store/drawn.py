"""The polygons that a person drew on a slide. They are stored by content, and so outlast any refit."""

import json

import shapely

from stainops.archive.content import digest
from stainops.errors import DamagedError
from stainops.slides.outlines import Outlines
from stainops.storage import Location
from stainops.store.dataset import Dataset


def store_drawn(dataset: Dataset, outlines: Outlines) -> str | None:
    """Returns the value for `Description.outlines`."""
    areas = {kind: area.wkt for kind, area in vars(outlines).items() if area is not None}
    if not areas:
        return None
    text = json.dumps(areas)
    drawn_file(dataset, digest(text)).write(text.encode())
    return digest(text)


def read_drawn(dataset: Dataset, name: str | None) -> Outlines:
    if name is None:
        return Outlines()
    text = (drawn_file(dataset, name).read_if_present() or b"").decode(errors="replace")
    if digest(text) != name:
        raise DamagedError(
            "its edited masks are lost or damaged; give them to `stainops review --masks` again"
        )
    return Outlines(**{kind: shapely.from_wkt(area) for kind, area in json.loads(text).items()})


def drawn_file(dataset: Dataset, name: str) -> Location:
    return dataset.root / f"ledger/outlines/{name}"
