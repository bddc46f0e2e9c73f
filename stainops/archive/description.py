"""What people say of a slide. It can change while the pixels stay."""

from typing import Literal

from stainops.archive.identity import Frozen

Decision = Literal["keep", "exclude"]


class Description(Frozen):
    centre: str
    patient: str | None = None
    label: str | None = None
    stain: str | None = None
    split: str | None = None
    table_mpp: float | None = None
    columns: dict[str, str] = {}
    """The cohort table's other columns."""
    from_table: list[str] = []
    """Which of the facts above a table gave. They last until a table says otherwise."""
    decision: Decision | None = None
    note: str | None = None
    decided: str | None = None
    """The date of the decision."""
    outlines: str | None = None
    """A digest of the polygons that a person drew for the slide's masks."""
