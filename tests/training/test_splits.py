from collections import Counter

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from stainops.training.splits import Case, Splits, held_out

slides = st.lists(st.tuples(st.integers(0, 25), st.sampled_from("abc"), st.sampled_from("xy")), max_size=60)


def cases(described):
    return [
        Case(f"s{number}", f"p{patient}", centre, frozenset(label))
        for number, (patient, centre, label) in enumerate(described)
    ]


@given(slides, slides)
def test_no_patient_is_in_two_splits_and_none_moves_when_slides_are_added(first, later):
    splits = Splits()
    splits.assign(cases(first))
    before = {slide: place.split for slide, place in splits.slides.items()}
    splits = Splits.model_validate_json(splits.model_dump_json())
    everyone = cases(first + later)
    assert not splits.assign(everyone)
    pairs = {(case.patient, splits.slides[case.slide_id].split) for case in everyone}
    assert len(pairs) == len({case.patient for case in everyone})
    assert before.items() <= {slide: place.split for slide, place in splits.slides.items()}.items()


@given(slides, st.randoms())
def test_the_order_of_slides_changes_nothing(described, random):
    first, second = Splits(), Splits()
    first.assign(cases(described))
    second.assign(random.sample(cases(described), len(described)))
    assert first == second


def test_every_centre_and_label_is_split_in_proportion_even_if_patients_come_one_by_one():
    sizes = {("a", "x"): 100, ("a", "y"): 20, ("b", "x"): 13, ("b", "y"): 60, ("c", "y"): 7}
    groups = [group for group, size in sizes.items() for _ in range(size)]
    everyone = cases((number, *group) for number, group in enumerate(groups))
    at_once, in_turn = Splits(), Splits()
    at_once.assign(everyone)
    mixed = [everyone[number * 37 % len(everyone)] for number in range(len(everyone))]
    for count in range(len(mixed)):
        in_turn.assign(mixed[: count + 1])
    for splits in (at_once, in_turn):
        counts = Counter((case.centre, *case.labels, splits.slides[case.slide_id].split) for case in everyone)
        for group, size in sizes.items():
            for split, share in {"train": 0.7, "val": 0.15, "test": 0.15}.items():
                assert abs(counts[*group, split] - share * size) < 1.5


def test_a_small_cohort_has_both_labels_in_every_split():
    everyone = cases((4 * i + c, "abcd"[c], "xyx"[i]) for c in range(4) for i in range(3))
    splits = Splits()
    splits.assign(everyone)
    assert len({(splits.slides[case.slide_id].split, *case.labels) for case in everyone}) == 6


def test_two_patients_who_prove_to_be_one_leave_the_test_split():
    splits = Splits(proportions=(0.5, 0, 0.5))
    splits.assign(cases([(0, "a", "x"), (1, "a", "x")]))
    assert {place.split for place in splits.slides.values()} == {"train", "test"}
    assert splits.assign(cases([(7, "a", "x"), (7, "a", "x")])) == ["p7"]
    assert {place.split for place in splits.slides.values()} == {"train"}


@given(slides.filter(bool), st.sampled_from("abc"))
def test_a_held_out_centre_shares_neither_slide_nor_patient_with_the_rest(described, centre):
    splits = Splits()
    splits.assign(everyone := cases(described))
    rows = [
        {"patient": case.patient, "centre": case.centre, "split": place.split, "home_centre": place.home}
        for case in everyone
        for place in [splits.slides[case.slide_id]]
    ]
    used = [row for row in held_out(pa.Table.from_pylist(rows), centre).to_pylist() if row["split"]]
    assert all((row["split"] == "test") == (row["centre"] == centre) for row in used)
    assert len({(row["patient"], row["split"]) for row in used}) == len({case.patient for case in everyone})
