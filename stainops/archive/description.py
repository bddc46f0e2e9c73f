"""What people say of a slide. It can change while the pixels stay."""

from collections.abc import Mapping, Sequence
from typing import Literal

from stainops.archive.cohort import CohortTable
from stainops.archive.joining import from_tables
from stainops.archive.labelling import Facts, from_names
from stainops.models import Frozen

Decision = Literal["keep", "exclude"]
_FIELDS = {fact: fact for fact in ("centre", "patient", "label", "stain", "split")} | {"mpp": "table_mpp"}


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
    """The date of the decision, or of its withdrawal."""
    outlines: str | None = None
    """A digest of the polygons that a person drew for the slide's masks."""
    patch_facts: str | None = None
    """For a slide of patches, a digest of their paths and of all that the table says of each."""


def describe(
    listed: Sequence[str],
    earlier: Mapping[str, Description],
    former_ids: Mapping[str, str],
    tables: Sequence[CohortTable],
    centre_from: str | None,
) -> tuple[dict[str, Description], list[str]]:
    """The description of each slide of one SOURCE, listed or not, and notices for the user.

    `earlier` has what DEST knew of each, by its present ID, to which `former_ids` leads. A table wins over
    the name, and over earlier tables only in the slides and columns that it has.
    """
    named = from_names(sorted({*listed, *earlier}), centre_from)
    patients = {i: _merged(facts, {}, earlier.get(i)).patient for i, facts in named.items()} if tables else {}
    tabled, notices = from_tables(tables, {**former_ids, **{i: i for i in named}}, patients)
    return {i: _merged(facts, tabled.get(i, {}), earlier.get(i)) for i, facts in named.items()}, notices


def _merged(named: Facts, tabled: Facts, earlier: Description | None) -> Description:
    earlier = Description.part_of(earlier) if earlier else Description(centre="")
    tabled = dict(tabled)
    columns = _given(earlier.columns | tabled.pop("columns", {}))
    given = _given({fact: getattr(earlier, _FIELDS[fact]) for fact in earlier.from_table} | tabled)
    facts = {field: (named | given).get(fact) for fact, field in _FIELDS.items()}
    return earlier.replace(**facts, columns=columns, from_table=sorted(given))


def _given(facts: Facts) -> Facts:
    return {fact: value for fact, value in facts.items() if value is not None}
