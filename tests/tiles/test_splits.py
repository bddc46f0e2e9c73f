from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.errors import SetupError
from stainops.notices import collect_notices
from stainops.store.tables import SlideRow
from stainops.tiles.indexer import assign_slides
from stainops.tiles.memory import TileMemory
from stainops.tiles.options import TileOptions
from stainops.tiles.splits import hold_out_centres
from stainops.tiles.targets import Target

slides = st.lists(st.tuples(st.integers(0, 25), st.sampled_from("abc"), st.sampled_from("xy")), max_size=60)


def slide(name, patient, centre="a", label="x", **fields):
    facts = {"slide_id": name, "key": f"key-{name}", "patient": patient, "centre": centre, "label": label}
    done = {"status": "done", "source": name, "source_version": "1", "has_output": True, "usable": True}
    return SlideRow(**facts | done | fields)


def cohort(described):
    return [slide(f"s{number}", f"p{patient}", *rest) for number, (patient, *rest) in enumerate(described)]


class Indexing:
    """Successive indexes of one dataset, which hand on only what is saved."""

    def __init__(self):
        self.saved = TileMemory().model_dump_json()

    def __call__(self, rows, column="split", **values):
        memory, options = TileMemory.model_validate_json(self.saved), TileOptions(**values)
        options = memory.apply_options(options)
        rows = [row.replace(patient=row.slide_id) for row in rows] if memory.patient_from else rows
        with collect_notices() as self.notices:
            usable = [row for row in rows if row.usable]
            self.cells = assign_slides(rows, usable, Target.of(options, usable), {}, memory.splits, options)
        self.saved = memory.model_dump_json()
        return {cells["slide_id"]: cells[column] for cells in self.cells}


def halved():
    """Two patients' slides, the first in train and the second in test."""
    rows = [slide("one", "5"), slide("two", "7")]
    splits = (index := Indexing())(rows, splits="1,0,1")
    return index, *sorted(rows, key=lambda row: splits[row.slide_id] == "test")


@given(slides, slides)
def test_no_patient_is_in_two_splits_and_none_moves_when_slides_are_added(first, later):
    before = (index := Indexing())(cohort(first))
    after = index(everyone := cohort(first + later))
    assert len({(row.patient, after[row.slide_id]) for row in everyone}) == len({r.patient for r in everyone})
    assert before.items() <= after.items()
    assert not index.notices


@given(slides, st.randoms())
def test_the_order_of_slides_changes_nothing(described, random):
    assert Indexing()(cohort(described)) == Indexing()(random.sample(cohort(described), len(described)))


def test_every_centre_and_label_is_split_in_proportion_even_if_patients_come_a_few_at_a_time():
    sizes = {("a", "x"): 100, ("a", "y"): 20, ("b", "x"): 13, ("b", "y"): 60, ("c", "y"): 7}
    groups = [group for group, size in sizes.items() for _ in range(size)]
    everyone = cohort((number, *group) for number, group in enumerate(groups))
    mixed, in_turn = [everyone[number * 37 % len(everyone)] for number in range(len(everyone))], Indexing()
    for count in range(1, len(mixed), 7):
        in_turn(mixed[:count])
    for splits in (Indexing()(everyone), in_turn(everyone)):
        counts = Counter((row.centre, row.label, splits[row.slide_id]) for row in everyone)
        for group, size in sizes.items():
            for split, share in {"train": 0.7, "val": 0.15, "test": 0.15}.items():
                assert abs(counts[*group, split] - share * size) < 2


def test_a_small_cohort_has_both_labels_in_every_split():
    splits = Indexing()(
        everyone := cohort((4 * i + c, "abcd"[c], "xyx"[i]) for c in range(4) for i in range(3))
    )
    assert len({(splits[row.slide_id], row.label) for row in everyone}) == 6


@pytest.mark.parametrize("labels", [100, 90, 50, 33, 25, 14])
def test_splits_keep_their_proportions_however_many_labels_there_are(labels):
    counts = Counter(Indexing()(cohort((n, "abc"[n % 3], f"l{n % labels}") for n in range(100))).values())
    assert counts == pytest.approx({"train": 70, "val": 15, "test": 15}, abs=3)


@pytest.mark.parametrize(
    "tie",
    [
        lambda seen: {"patient": seen.patient},
        lambda seen: {"patient": f"00{seen.patient}"},
        lambda seen: {"same_glass_as": seen.slide_id},
    ],
    ids=["corrected", "look-alike", "rescan"],
)
def test_patients_who_prove_to_be_one_leave_the_test_split(tie):
    index, seen, unseen = halved()
    assert set(index([seen, unseen.replace(**tie(seen))]).values()) == {"train"}
    assert "changed split" in index.notices[-1]


def test_a_copy_ties_its_patient_to_the_originals_unless_it_is_excluded():
    for decision, split in ((None, "train"), ("exclude", "test")):
        index, seen, unseen = halved()
        copy = slide("copy", unseen.patient, duplicate_of=seen.slide_id, usable=False, decision=decision)
        assert index([seen, unseen, copy]) == {seen.slide_id: "train", unseen.slide_id: split}


def test_a_look_alike_of_a_patient_who_has_left_takes_their_split():
    index, seen, unseen = halved()
    assert index([seen, slide("new", f"0{unseen.patient}")], splits="1,0,0")["new"] == "test"


@pytest.mark.parametrize(
    "change",
    [
        {"slide_id": "renamed", "patient": "other"},
        {"key": "fitted again", "patient": "other"},
        {"slide_id": "renamed", "source_key": "new", "rescanned": ("unseen",), "patient": "other"},
        {"patient": None},
    ],
)
def test_a_split_follows_a_slide(change):
    index, seen, unseen = halved()
    change = change | ({"rescanned": (unseen.source_key,)} if "rescanned" in change else {})
    assert index([seen, changed := unseen.replace(**change)], splits="1,0,0")[changed.slide_id] == "test"


def test_a_name_moves_nobody_who_is_placed_and_is_not_inherited():
    index, seen, unseen = halved()
    assert set(index([unseen, seen.replace(source_key="new", patient=unseen.patient)]).values()) == {"test"}
    index, seen, unseen = halved()
    rows = [unseen.replace(slide_id="moved"), unseen.replace(source_key="new", patient="9")]
    assert index(rows, splits="1,0,0") == {"moved": "test", unseen.slide_id: "train"}


def test_the_tables_split_is_obeyed_and_reaches_a_patients_other_slides():
    index, seen, unseen = halved()
    rows = [
        seen.replace(split="val"),
        slide("more", seen.patient),
        slide("alone", None, split="test"),
        unseen,
    ]
    expected = {seen.slide_id: "val", "more": "val", "alone": "test", unseen.slide_id: "test"}
    assert index(rows) == expected
    assert index(rows[:3], reshuffle=1).items() < expected.items()
    with pytest.raises(SetupError, match=r"(?=.*more is in test)(?=.* in val)"):
        index([rows[0], rows[1].replace(split="test")])


@given(slides, slides, st.integers(2, 5))
def test_folds_are_by_patient_even_and_lasting(first, later, folds):
    first = [*((30 + n, "a", "x") for n in range(folds)), *first]
    before = (index := Indexing())(rows := cohort(first), "fold", folds=folds)
    sizes = Counter(fold for _, fold in {(row.patient, before[row.slide_id]) for row in rows})
    assert sizes.keys() == set(range(folds))
    assert sizes.total() == len({row.patient for row in rows})
    assert max(sizes.values()) - min(sizes.values()) <= 3
    index(rows)
    assert before.items() <= index(cohort(first + later), "fold", folds=folds).items()


def test_folds_share_out_each_label_and_leave_a_tables_test_set_alone():
    rows = cohort((n, "abc"[n % 3], "y" if n < 10 else "x") for n in range(60))
    folds = Indexing()([*rows, slide("reserved", "q", split="test")], "fold", folds=5)
    assert folds["reserved"] is None
    assert Counter((folds[row.slide_id], row.label) for row in rows) == {
        (fold, label): count for fold in range(5) for label, count in (("x", 10), ("y", 2))
    }


def test_folds_can_keep_each_centre_whole():
    sizes = {"a": 9, "b": 5, "c": 4, "d": 6, "e": 3}
    rows = cohort((f"{centre}{n}", centre) for centre, size in sizes.items() for n in range(size))
    visitor = [slide("away", "pa0", "b"), slide("home", "pa0", "a")]
    folds = Indexing()(rows + visitor, "fold", folds=3, whole_centres=True)
    assert len({(row.centre, folds[row.slide_id]) for row in rows}) == len(sizes)
    assert Counter(folds[row.slide_id] for row in rows) == {0: 9, 1: 9, 2: 9}
    assert (folds["away"], folds["home"]) == (None, folds["s0"])
    with pytest.raises(SetupError, match="6 folds need as many centres"):
        Indexing()(rows, folds=6, whole_centres=True)


@given(slides.filter(bool), st.sampled_from(["a", "b", "ac"]))
def test_held_out_centres_share_neither_slide_nor_patient_with_the_rest(described, centres):
    (index := Indexing())(rows := cohort(described))
    used = [
        c
        for c in hold_out_centres(pa.Table.from_pylist(index.cells), list(centres)).to_pylist()
        if c["split"]
    ]
    assert all((cells["split"] == "test") == (cells["centre"] in centres) for cells in used)
    assert len({(cells["patient"], cells["split"]) for cells in used}) == len({row.patient for row in rows})


def test_a_split_that_a_table_gave_lasts_under_every_spelling_of_the_patient():
    index, seen, _ = halved()
    respelled = seen.replace(patient=f"0{seen.patient}")
    index([respelled.replace(split="test")])
    assert (index([respelled]), index.notices) == ({seen.slide_id: "test"}, [])


def test_slides_that_are_their_own_patients_keep_their_splits_when_they_swap_names():
    rows = [slide("one", None), slide("two", None)]
    before = (index := Indexing())(rows, patient_from="slide", splits="1,0,1")
    after = index([rows[0].replace(slide_id="two"), rows[1].replace(slide_id="one")])
    assert after["two"] == before["one"] != before["two"] == after["one"]
