"""report.html, as headless Chromium shows it."""

import re

import numpy as np
import pandas as pd
import pypdfium2
import pytest

from stainops.report.page import write_report
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from tests.support.slide_rows import made_up_rows, slide_row

pytestmark = pytest.mark.slow

HOSTILE = [
    "<script>document.title='hit'</script>",
    "\"'><img src=x onerror=document.title='hit'>",
    "</title></svg></table><style>*{display:none}</style><!--",
    "{{ 7*7 }} &amp; 100% Zürich 東京",
]


def cells(page, rows):
    return page.locator(rows).evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.textContent.trim()))"
    )


def sections(page):
    return page.locator("section").evaluate_all("sections => sections.map(section => section.id)")


def found(page):
    return page.locator(".card .name").all_text_contents()


def test_hostile_text_stays_text_wherever_it_appears(show, scratch_dataset):
    rows = [
        row.replace(slide_id=f"{HOSTILE[i % 4]}{i}", centre=HOSTILE[i % 4], label=HOSTILE[i // 4])
        for i, row in enumerate(made_up_rows(16, 4))
    ]
    for i, text in enumerate(HOSTILE):
        rows[i] = rows[i].replace(flags=[text], decision="keep", note=text, decided="2026-01-31")
    rows += [slide_row(text, text, status="failed", reason=text) for text in HOSTILE]
    manifest = scratch_dataset.manifest.model_copy(update={"reference_origin": HOSTILE[0]})
    # Without its content security policy, so that the page has to be harmless by itself.
    page = show(Dataset(scratch_dataset.root, manifest), rows, bypass_csp=True)

    for section in ("centres", "labels", "ranking"):
        assert sorted(row[0] for row in cells(page, f"#{section} tbody tr")) == sorted(HOSTILE)
    assert cells(page, "#failed tbody tr") == [[text] * 3 for text in HOSTILE]
    assert [row[2] for row in cells(page, "#flagged tbody tr")] == HOSTILE
    assert HOSTILE[0] in page.inner_text("footer")
    assert sorted(found(page)) == sorted(row.slide_id for row in rows)
    page.locator("#decided a").first.click()
    for i, text in enumerate(HOSTILE):
        assert (page.text_content("#viewed"), page.input_value("#note")) == (f"{text}{i}", text)
        page.keyboard.press("ArrowRight")
    assert [page.locator(part).count() for part in ("style", "script", "[onerror]")] == [1, 2, 0]
    assert page.title() == "copy: stainops report"


def test_slides_are_found_by_name_centre_flag_and_status(show, scratch_dataset):
    rows = [
        slide_row(
            "Zürich/1.svs", "Zürich", flags=["pen"], amounts={"pen": 0.125}, same_glass_as="Zürich/1.svs"
        ),
        slide_row("Zürich/2.svs", "Zürich", held="its name says PAS", same_glass_as="Zürich/1.svs"),
        slide_row("leeds/1.svs", "leeds", status="failed", reason="the file is empty"),
        slide_row("york/1.svs", "york", held="a duplicate", duplicate_of="Zürich/1.svs"),
        slide_row("york/2.svs", "york", patient="Jane Doe", lab_after=[50, 28, -16, 14, 7, 5]),
    ]
    page = show(scratch_dataset, rows, viewport={"width": 360, "height": 700})
    assert "Jane" not in page.content()
    assert page.inner_text("h1.doubt") == "Every slide from leeds failed."
    for link, expected in [
        (".tally .held", [1, 3]),
        (".ranking th a:text-is('york')", [3, 4]),
        (".ranking .failed", [2]),
        ("#flagged .pill", [0]),
    ]:
        page.click(link)
        assert found(page) == [rows[i].slide_id for i in expected]
    page.click("#clear")
    page.keyboard.press("/")
    page.keyboard.type("ZURICH pas")
    assert found(page) == ["Zürich/2.svs"]
    page.click("#clear")
    page.select_option("[name=status]", label="Duplicate")
    page.click(".card")
    page.click("#relatives a")
    assert "12.5%" in page.inner_text("#flags")
    assert page.locator("#relatives li").all_inner_texts() == [
        "The same physical slide as Zürich/2.svs",
        "It has a duplicate, york/1.svs",
    ]


def test_marks_follow_a_rename_and_go_with_a_forgotten_slide(show, scratch_dataset):
    page = show(scratch_dataset, [slide_row("old"), slide_row("secret")])
    page.click(".card")
    for key in ("x", "ArrowRight", "k"):
        page.keyboard.press(key)
    write_report(scratch_dataset, [slide_row("new", former_ids=("old",))])
    page.reload()
    assert page.get_attribute(".card", "data-mark") == "exclude"
    assert "secret" not in page.evaluate("JSON.stringify(localStorage)")


def test_centres_can_be_ranked_as_they_were_before(show, scratch_dataset):
    page = show(scratch_dataset, made_up_rows(40, 8))
    for column, moment in [(2, "after"), (1, "before")]:
        page.click(f"[data-rank={moment}]")
        distances = [float(row[column]) for row in cells(page, ".ranking tbody tr")]
        assert distances == sorted(distances, reverse=True)
        assert distances[0] > distances[-1]


@pytest.mark.parametrize("key", ["centre", "label"])
def test_the_tables_show_what_pandas_computes(show, scratch_dataset, key):
    rows = [*made_up_rows(60, 3), slide_row("lone", "site-999", label="unsure", patient="p")]
    page = show(scratch_dataset, [*rows, slide_row("uncounted", "site-000", label="tumour", held="PAS")])
    shown = cells(page, f"#{key}s tbody tr")
    for row, (name, group) in zip(shown, pd.DataFrame(map(dict, rows)).groupby(key), strict=True):
        nmi = group[["nmi_before", "nmi_after"]]
        figures = [*nmi.mean(), *nmi.std(), *(nmi.std() / nmi.mean())]
        assert row[:2] == [name, str(len(group))]
        assert row[4:] == ["–" if np.isnan(figure) else f"{figure:.3f}" for figure in figures]
    assert cells(page, f"#{key}s tr.small") == shown[-1:]
    vectors = {row[0]: row[2] for row in cells(page, "#stains tbody tr")}
    assert vectors["site-000"] == " ".join(f"{value:.2f}" for value in rows[0].haematoxylin)
    assert shown[0][0] in vectors


BASICS = ["ranking", "slides", "measurements", "centres", "stains"]
COHORT = made_up_rows(24, 4)
SPARSE = {
    "no slide": ([], [], "No slide is usable"),
    "none usable": ([slide_row("x", held="why")], ["ranking", "slides", "held"], "1 held slide"),
    "one slide": ([slide_row("x")], BASICS, "nothing to compare it with"),
    "one label": (
        [row.replace(centre="a", label="x") for row in COHORT],
        [*BASICS[:-1], "labels", "stains"],
        "too few labels",
    ),
    "no patients": (
        [row.replace(patient=None, label=None) for row in COHORT],
        BASICS,
        "The patient is unknown for 24 slides",
    ),
    "long names": ([slide_row("x" * 900 + c, "y" * 900 + c) for c in "ab"], BASICS, "alike in colour"),
}


@pytest.mark.parametrize(("rows", "expected", "words"), SPARSE.values(), ids=SPARSE)
def test_a_sparse_dataset_shows_only_what_can_be_known(show, scratch_dataset, rows, expected, words):
    page = show(scratch_dataset, rows)
    assert sections(page) == [*expected, "method"]
    assert words in page.inner_text("body")


def test_a_slide_is_shown_from_its_ledger_under_masks_that_can_be_hidden(show, two_centres):
    page = show(two_centres)
    page.click(".card")
    page.wait_for_function(
        "() => [...document.querySelectorAll('#viewer img')].filter(i => i.naturalWidth).length == 5"
    )
    slide, masks = page.locator("#scanned img").all()
    assert slide.bounding_box() == masks.bounding_box()
    page.keyboard.press("m")
    assert slide.is_visible()
    assert masks.is_hidden()


def test_the_file_alone_gives_the_summary_and_says_where_the_pictures_are(show, scratch_dataset):
    example = scratch_dataset.ledger.slide(Index(scratch_dataset).sorted_rows()[0].key) / "example.jpg"
    example.write(example.read()[:60])
    rows = [row.replace(same_glass_as=None) for row in Index(scratch_dataset).sorted_rows()]
    write_report(scratch_dataset, rows)
    (scratch_dataset.root / "ledger").delete_tree()

    page = show(scratch_dataset, java_script_enabled=False)
    assert "2 usable" in page.inner_text(".tally")
    assert [page.locator(part).count() for part in (".pairs img[src^='data:']", ".pairs .absent")] == [2, 1]
    page = show(scratch_dataset)
    page.click("nav [href='#slides']")
    page.wait_for_selector("#pictureless")


def test_long_lists_are_printed_whole(show, scratch_dataset):
    rows = [slide_row(f"bad-{i}.svs", status="failed", reason="empty") for i in range(250)]
    rows += [slide_row(f"pen-{i}.svs", flags=["pen"]) for i in range(40)]
    printed = pypdfium2.PdfDocument(show(scratch_dataset, rows).pdf())
    text = "\n".join(sheet.get_textpage().get_text_bounded() for sheet in printed)
    assert set(re.findall(r"(?:bad|pen)-\d+\.svs", text)) == {row.slide_id for row in rows}


def test_20000_slides_make_a_small_page_from_few_reads(show, scratch_dataset, monkeypatch):
    rows = made_up_rows(20_000, 400)
    rows[::10] = [row.replace(flags=["pen"], amounts={"pen": 0.1}) for row in rows[::10]]
    rows[777] = rows[777].replace(lab_after=[20, 28, -16, 14, 7, 5])
    rows += [slide_row(f"bad/{i}.svs", status="failed", reason="the file is empty") for i in range(500)]
    previews = scratch_dataset.ledger.slide(Index(scratch_dataset).sorted_rows()[0].key)
    reads, read = [], Location.read
    with monkeypatch.context() as patch:  # every slide has the same previews
        patch.setattr(Location, "read", lambda place: reads.append(place) or read(previews / place.name))
        report = write_report(scratch_dataset, rows)
    assert len(reads) < 20
    assert report.entry().size < 6e6

    page = show(scratch_dataset)
    assert page.evaluate("document.documentElement.scrollHeight") < 10_000
    assert page.locator("img").count() < 50
    page.select_option("[name=order]", "distance")
    assert found(page)[0] == rows[777].slide_id
    page.select_option("[name=flag]", "pen")
    page.click("#later")
    assert page.inner_text("#pages span") == "31 to 60 of 2,000"
