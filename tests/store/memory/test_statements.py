"""Statements that are rebuilt from a table's rows, as for an older format, give those rows' facts."""

from hypothesis import given
from hypothesis import strategies as st

from stainops.store.memory.facts import with_facts
from stainops.store.memory.forgotten import Forgotten
from stainops.store.memory.statements import Statements
from tests.support.slide_rows import slide_row

words = st.sampled_from(["a", "b", "007", "7"])


@st.composite
def cohorts(draw):
    rows = []
    for number in range(draw(st.integers(1, 6))):
        facts = {"centre": draw(words), "patient": draw(st.none() | words), "label": draw(st.none() | words)}
        # A label can come only from a table, and the other two also from a rule that was not recorded.
        from_table = [fact for fact in facts if facts[fact] and (fact == "label" or draw(st.booleans()))]
        columns = draw(st.dictionaries(st.sampled_from(["age", "size [mm]"]), words))
        rows.append(slide_row(f"a/{number}.svs", **facts, from_table=sorted(from_table), columns=columns))
    return rows


def facts(rows):
    return [(row.centre, row.patient, row.label, row.columns, row.from_table) for row in rows]


@given(cohorts())
def test_the_facts_come_back(rows):
    stored = Statements.from_rows(rows).model_dump_json(exclude_defaults=True)
    statements = Statements.model_validate_json(stored)
    assert facts(with_facts(rows, statements, Forgotten())) == facts(rows)
    assert all(statements.keeps(heading) for row in rows for heading in row.columns)


def test_copied_cells_do_not_follow_a_slide_to_another_patient():
    row = slide_row("a/1.svs", patient="p1", label="x", columns={"os": "9"}, from_table=["label", "patient"])
    statements = Statements.from_rows([row])
    statements.slides[row.source_key] = statements.about(row).with_cells({"patient": "p2"})
    assert facts(with_facts([row], statements, Forgotten())) == [("a", "p2", None, {}, ["patient"])]


def test_a_new_rule_replaces_what_a_lost_one_gave():
    row = slide_row("scans/LDS_1.svs", centre="LDS", patient="1")
    statements = Statements.from_rows([row])
    for rule, expected in [(None, ("LDS", "1")), ("folder", ("scans", None))]:
        statements.set_rule([row], rule)
        assert facts(with_facts([row], statements, Forgotten()))[0][:2] == expected
