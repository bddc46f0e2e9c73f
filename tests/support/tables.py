"""Cohort tables applied to made-up slides, as a run applies them, but with no pixels."""

from typing import NamedTuple

from stainops.archive.cohort.joining import join_tables, key_finder
from stainops.archive.cohort.spreadsheet import Choices
from stainops.archive.cohort.table import read_tables
from stainops.notices import collect_notices
from stainops.store.memory.facts import with_facts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from tests.support.slide_rows import slide_row


class Told(NamedTuple):
    rows: list
    understood: list
    notices: list

    def column(self, name):
        return [row.columns.get(name) or getattr(row, name, None) for row in self.rows]


def tell(slide_ids, *files, columns=(), sheets=()):
    """The slides' rows after these files are given to a run that keeps every column."""
    statements = Statements(keep_columns=("*",))
    slides = {
        row.slide_id: row for row in with_facts(list(map(slide_row, slide_ids)), statements, Forgotten())
    }
    with collect_notices() as notices:
        tables = read_tables(list(map(str, files)), Choices(columns, sheets), key_finder(slides))
        joined = join_tables(tables, slides, statements.keeps)
    statements.tell(joined, slides, Forgotten())
    return Told(with_facts(list(slides.values()), statements, Forgotten()), joined.understood, notices)


def barcode(patient, sample="01Z"):
    return f"{patient}-{sample}-00-DX1.svs"
