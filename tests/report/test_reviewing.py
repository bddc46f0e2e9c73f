"""Reviewing slides in the report: marks, saved files and the viewer. All tests share one browser tab."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from stainops.curation.review import review
from stainops.report.page import write_report
from stainops.store.index import Index
from tests.support.archives import table
from tests.support.slide_rows import made_up_rows, slide_row

pytestmark = pytest.mark.slow

FIRST, SECOND = "centre-b/slide.tiff", "centre-d/slide.tiff"
DESKTOP = {"width": 1280, "height": 720}
NOT_SAVED, SAVED = "1 change, not yet saved.", "1 change, saved."


@pytest.fixture(scope="module")
def tab(browser):
    with browser.new_context(offline=True) as context:
        page = context.new_page()
        page.on("dialog", lambda dialog: dialog.accept())
        yield page


@pytest.fixture
def page(tab, scratch_dataset):
    """The report of a dataset of this test's own. Marks are stored by path, so it starts with none."""
    errors = []
    tab.on("pageerror", listener := lambda error: errors.append(error))
    tab.set_viewport_size(DESKTOP)
    tab.goto(address(scratch_dataset.root.path))
    yield tab
    tab.remove_listener("pageerror", listener)
    assert not errors


@pytest.fixture
def show_rows(page, scratch_dataset):
    """Shows other rows in that report."""

    def show_rows(rows):
        write_report(scratch_dataset, rows)
        page.reload()

    return show_rows


@pytest.fixture
def apply(scratch_dataset):
    """Applies files in turn, and returns the decision and note of the first slide."""

    def apply(*files):
        for file in files:
            review(scratch_dataset.root.url, str(file))
        row = table(Path(scratch_dataset.root.path))[FIRST]
        return row["decision"], row["note"]

    return apply


@pytest.fixture
def save(page, tmp_path):
    """Saves with the keyboard, and returns the file."""

    def save():
        with page.expect_download() as download:
            page.keyboard.press("s")
        assert page.text_content("#file") == download.value.suggested_filename
        return shutil.copy(download.value.path(), tmp_path / f"{len(list(tmp_path.iterdir()))}.csv")

    return save


def address(folder):
    return Path(folder, "report.html").as_uri()


def view(page, slide_id):
    page.click(f".card[data-slide='{slide_id}']")


def mark(page, slide_id, keys):
    view(page, slide_id)
    page.keyboard.type(keys)
    page.keyboard.press("Escape")
    page.wait_for_function("() => !history.state")


def bar(page):
    return page.inner_text("#pending b") if page.is_visible("#pending") else None


def lines(file):
    with Path(file).open(encoding="utf-8-sig", newline="") as stream:
        return list(csv.reader(stream))[1:]


def found(page):
    return page.locator(".card .name").all_text_contents()


def captions(page):
    return page.locator("#viewer figcaption:visible").all_inner_texts()


@pytest.mark.parametrize("order", [1, -1])
def test_one_reviewers_note_and_anothers_exclusion_both_stand(page, save, apply, order):
    mark(page, FIRST, "x")
    exclusion = save()
    page.click("#dismiss")
    assert bar(page) is None
    mark(page, FIRST, "nask Leeds\n")
    assert apply(*[exclusion, save()][::order]) == ("exclude", "ask Leeds")


@pytest.mark.parametrize("is_applied_between", [False, True])
def test_a_mark_that_is_undone_after_saving_is_withdrawn_by_later_files(
    page, save, apply, is_applied_between
):
    mark(page, FIRST, "xntorn\n")
    first = save()
    assert bar(page) == SAVED
    mark(page, FIRST, "u")
    view(page, FIRST)
    page.fill("#note", "")
    assert page.inner_text("#saving b") == NOT_SAVED
    if is_applied_between:
        assert apply(first) == ("exclude", "torn")
    page.reload()
    assert bar(page) == NOT_SAVED
    save()
    page.reload()
    assert bar(page) == SAVED
    mark(page, SECOND, "k")
    assert bar(page) == "2 changes, 1 not yet saved."
    assert apply(first, save()) == (None, None)
    page.reload()
    assert bar(page) is None


def test_the_bar_compares_the_marks_with_the_last_file(page, save):
    mark(page, FIRST, "xu")
    assert bar(page) is None
    mark(page, FIRST, "x")
    save()
    for keys, expected in [("k", NOT_SAVED), ("x", SAVED), ("u", NOT_SAVED)]:
        mark(page, FIRST, keys)
        assert bar(page) == expected
    page.click("#discard")
    assert (bar(page), page.get_attribute(f".card[data-slide='{FIRST}']", "data-mark")) == (SAVED, "exclude")


def test_a_saved_mark_does_not_come_back_after_someone_has_withdrawn_it(page, save, apply, tmp_path):
    mark(page, FIRST, "x")
    (withdrawal := tmp_path / "theirs.csv").write_text(f"slide,decision\n{FIRST},undecided\n")
    apply(save(), withdrawal)
    page.reload()
    assert bar(page) is None


def test_marks_made_in_two_tabs_all_hold(page, save):
    with page.context.new_page() as other:
        other.goto(page.url)
        view(page, FIRST)
        view(other, SECOND)
        page.keyboard.press("x")
        other.keyboard.type("k")
        other.keyboard.press("Escape")
        mark(other, FIRST, "nthin\n")
        page.wait_for_function("() => document.querySelector('#note').value == 'thin'")
        assert lines(save()) == [
            [FIRST, "exclude", "thin", "decision and note"],
            [SECOND, "keep", "", "decision"],
        ]
        other.wait_for_selector("#saved")


def test_marks_that_version_0_2_stored_are_taken_over(page, save):
    old = [[FIRST, {"decision": "undecided", "note": "ask ", "over": "[null,null,null]"}]]
    page.evaluate("old => localStorage.setItem(`stainops marks ${location.pathname}`, old)", json.dumps(old))
    page.reload()
    assert lines(save()) == [[FIRST, "", "ask", "note"]]


def test_a_picture_is_enlarged_alone_with_its_caption_by_click_or_key(page):
    page.locator(".card").first.press("Enter")
    everything = captions(page)
    small = page.locator("#normalized").bounding_box()
    page.click("#normalized")
    assert captions(page) == ["Slide, normalised"]
    assert page.locator("#normalized").bounding_box()["width"] > 1.9 * small["width"]
    page.keyboard.press("ArrowRight")
    assert captions(page) == everything
    assert len(set(everything)) == 4
    for caption in everything:
        page.keyboard.press("e")
        assert captions(page) == [caption]
        page.wait_for_function("() => document.querySelector('.enlarged img').height > 200")
    page.keyboard.press("Escape")
    assert captions(page) == everything


def test_a_slide_whose_stain_is_in_doubt_opens_without_masks(page, show_rows, scratch_dataset):
    first, second = Index(scratch_dataset).sorted_rows()
    show_rows([first.replace(usable=False, held="stain in doubt: it looks like PAS"), second])
    view(page, FIRST)
    for key, is_shown in [("Shift", False), ("m", True), ("ArrowRight", True), ("ArrowLeft", False)]:
        page.keyboard.press(key)
        assert page.is_visible("#scanned .overlay") == is_shown


def test_the_page_says_where_keeping_cannot_help(page, show_rows):
    kept = {"decision": "keep", "decided": "2026-01-31"}
    failed = {"status": "failed", "reason": "the file is empty"}
    grey = {"status": "rejected", "reason": "not RGB", "flags": ["overruled"]}
    show_rows(
        [
            slide_row("a", **failed),
            slide_row("b", **failed, **kept),
            slide_row("c", **grey, **kept),
            slide_row("d", **kept),
        ]
    )
    assert ["cannot help" in text for text in page.locator("#decided tbody tr").all_text_contents()] == [
        True,
        True,
        False,
    ]
    view(page, "a")
    page.keyboard.press("k")
    assert "cannot help, because it failed" in page.inner_text("#state")


def test_flagged_slides_and_notes_are_counted_filtered_and_listed(page, show_rows):
    show_rows(
        [
            slide_row("a", flags=["pen"]),
            slide_row("b", flags=["folds"]),
            slide_row("c", note="ask"),
            slide_row("d"),
        ]
    )
    page.click("#summary a:text-is('2 usable but flagged')")
    assert found(page) == ["a", "b"]
    page.click("#summary a:text-is('1 note with no decision')")
    assert page.locator("#noted td").all_inner_texts() == ["c", "a", "ask"]
    page.click("#clear")
    mark(page, "d", "nchatter\n")
    page.select_option("[name=decision]", label="With a note")
    assert found(page) == ["c", "d"]
    page.fill("[name=text]", "chatter")
    assert found(page) == ["d"]


def test_back_closes_the_viewer_and_a_reload_keeps_the_filters(page, show_rows):
    show_rows(made_up_rows(80, 2))
    page.select_option("[name=centre]", "site-001")
    page.click("#later")
    shown, report = found(page), page.url
    view(page, shown[-1])
    page.go_back()
    assert (page.url, page.is_visible("#viewer")) == (report, False)
    page.reload()
    assert (page.input_value("[name=centre]"), found(page)) == ("site-001", shown)
    mark(page, shown[0], "")
    page.go_back()
    assert page.url != report  # A viewer that was closed leaves no step behind.


def test_two_scans_of_one_physical_slide_appear_and_count_once(page, show_rows):
    rows = [row.replace(patient=None, same_glass_as=row.slide_id) for row in made_up_rows(6, 2)]
    show_rows([*rows, *(row.replace(slide_id=f"{row.slide_id} again") for row in rows)])
    assert len({link.get_attribute("data-slide")[:24] for link in page.locator(".pairs a").all()}) == 6
    assert "6 patients" in page.text_content("#centres")


BROKEN_WORDS = """elements => elements.flatMap(element => [...element.childNodes]).filter(node => {
    const range = document.createRange();
    range.selectNodeContents(node);
    const isWord = node.nodeType == Node.TEXT_NODE && !/[ -]/.test(node.data.trim());
    return isWord && range.getClientRects().length > 1;
}).map(node => node.data)"""


@pytest.mark.parametrize(("width", "height"), [(320, 568), (390, 844), (568, 320), (844, 390)])
def test_a_phone_has_room_for_names_pictures_and_the_bar(
    page, show_rows, scratch_dataset, save, width, height
):
    first, second = Index(scratch_dataset).sorted_rows()
    name = "Wolverhampton/histology_2024/resection_0413.svs"
    page.set_viewport_size({"width": width, "height": height})
    show_rows([first.replace(slide_id=name, centre="Wolverhampton", flags=["pen"]), second])
    mark(page, name, "x")
    save()
    assert page.locator("#pending").bounding_box()["height"] < 50
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    view(page, name)
    assert page.locator(".name, #viewed, .list td, .list a, .ranking th a").evaluate_all(BROKEN_WORDS) == []
    header, decision = (page.locator(part).bounding_box() for part in ("#viewer header", ".decision"))
    is_beside = decision["width"] < width / 2
    assert header["height"] + (0 if is_beside else decision["height"]) < height / 2
