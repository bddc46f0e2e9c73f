"""report.html, as headless Chromium shows it."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from stainops.report.page import write_report
from stainops.storage import Location
from stainops.store.dataset import Dataset
from stainops.store.index import Index
from tests.support.archives import put_slide
from tests.support.datasets import build_dataset
from tests.support.slide_rows import made_up_rows, slide_row

HOSTILE = [
    "<script>document.title='hit'</script>",
    "\"'><img src=x onerror=document.title='hit'>",
    "</title></svg></table><style>*{display:none}</style><!--",
    "{{ 7*7 }} &amp; 100% Zürich 東京",
]


@pytest.fixture(scope="module")  # no longer: Playwright occupies the thread's event loop
def tab():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium)
        # Without its content security policy, so that the page has to be harmless by itself.
        yield browser.new_page(bypass_csp=True, offline=True)
        browser.close()


@pytest.fixture
def show(tab):
    """Opens a dataset's report, written anew if rows are given, and checks what holds of every report."""
    requests = []

    def note(request):
        requests.append(request.url)

    def show(dataset, rows=None):
        if rows is not None:
            write_report(dataset, rows)
        url = Path(dataset.root.path, "report.html").as_uri()
        tab.goto(url)
        assert {request for request in requests if not request.startswith("data:")} == {url}
        assert tab.locator("script, [onerror], img:not([src^='data:']), a:not([href^='#'])").count() == 0
        assert tab.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert tab.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert tab.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not re.search(r"\b(nan|inf|None)\b", re.sub(r'"data:[^"]*"', "", tab.content()))
        return tab

    tab.on("request", note)
    yield show
    tab.remove_listener("request", note)


def cells(page, rows):
    return page.locator(rows).evaluate_all(
        "rows => rows.map(r => [...r.cells].map(c => c.textContent.trim()))"
    )


def sections(page):
    return page.locator("section").evaluate_all("sections => sections.map(section => section.id)")


def test_a_run_reports_on_every_kind_of_slide_with_its_name_as_text(show, tmp_path):
    put_slide(tmp_path / "in/<b>/<script>.tiff")
    (tmp_path / "in/<b>/<script>.svs").touch()
    for name, level in [("<script>", 240), ("black", 0)]:
        Image.new("RGB", (300, 300), (level,) * 3).save(tmp_path / f"in/<b>/{name}.png")
    page = show(build_dataset(tmp_path / "in", tmp_path / "<i>", outputs="none", accept=("*black*",)))

    assert page.title() == "<i>: stainops report"
    assert "2 of 4 slides done, from 1 centre" in page.inner_text(".tally")
    assert "<b>/<script>.tiff" in page.locator(".card b").all_inner_texts()
    for kind, name, why in [
        ("failed", "<script>.svs", "empty"),
        ("rejected", "<script>.png", "blank"),
        ("flagged", "black.png", "overruled"),
    ]:
        ((slide, centre, reason),) = cells(page, f"#{kind} tbody tr")
        assert (slide, centre) == (f"<b>/{name}", "<b>")
        assert why in reason
    assert page.locator(".pairs img").count() == 4
    assert "Only profiles and previews" in page.inner_text("footer")


def test_hostile_text_stays_text_wherever_it_appears(show, scratch_dataset):
    previews = scratch_dataset.ledger("centre-b/slide.tiff").path
    rows = [
        row.replace(slide_id=f"{HOSTILE[i % 4]}{i}", centre=HOSTILE[i % 4], label=HOSTILE[i // 6])
        for i, row in enumerate(made_up_rows(24, 4))
    ]
    rows[:4] = [row.replace(flags=[text]) for row, text in zip(rows, HOSTILE, strict=False)]
    for row in rows:
        shutil.copytree(previews, scratch_dataset.ledger(row.key).path)
    rows += [slide_row(t, t, status=status, reason=t) for status in ("failed", "rejected") for t in HOSTILE]
    manifest = scratch_dataset.manifest.model_copy(update={"reference_origin": HOSTILE[0]})
    page = show(Dataset(scratch_dataset.root, manifest), rows)

    assert page.title() == "copy: stainops report"
    assert page.locator("style").count() == 1
    for section in ("centres", "labels"):
        assert [row[0] for row in cells(page, f"#{section} tbody tr")] == sorted(HOSTILE)
    for section in ("failed", "rejected"):
        assert cells(page, f"#{section} tbody tr") == [[text] * 3 for text in HOSTILE]
    assert [row[2] for row in cells(page, "#flagged tbody tr")] == HOSTILE
    assert page.locator(".pairs figure").first.get_attribute("title") in {row.slide_id for row in rows}
    assert HOSTILE[0] in page.inner_text("footer")


@pytest.mark.parametrize("key", ["centre", "label"])
def test_the_tables_show_what_pandas_computes(show, scratch_dataset, key):
    rows = [*made_up_rows(60, 3), slide_row("lone", "site-999", label="unsure", patient="p")]
    page = show(scratch_dataset, rows)
    shown = cells(page, f"#{key}s tbody tr")
    for row, (name, group) in zip(shown, pd.DataFrame(rows).groupby(key), strict=True):
        nmi = group[["nmi_before", "nmi_after"]]
        figures = [*nmi.mean(), *nmi.std(), *(nmi.std() / nmi.mean())]
        assert row[:2] == [name, str(len(group))]
        assert row[4:] == ["–" if np.isnan(figure) else f"{figure:.3f}" for figure in figures]
    assert cells(page, f"#{key}s tr.small") == shown[-1:]
    vectors = {row[0]: row[2] for row in cells(page, "#stains tbody tr")}
    assert vectors["site-000"] == " ".join(f"{value:.2f}" for value in rows[0].haematoxylin)
    assert shown[0][0] in vectors


BASICS = ["examples", "slides", "centres", "stains"]
COHORT = made_up_rows(24, 4)
SPARSE = {
    "no slide": ([], [], "No slide has been normalised"),
    "none done": ([slide_row("x", status="failed", reason="why")], ["failed"], "0 of 1 slide done"),
    "one slide": ([slide_row("x")], BASICS, "nothing to compare it with"),
    "one centre": ([row.replace(centre="a", label=None) for row in COHORT], BASICS, "Not judged"),
    "one label": (
        [row.replace(label="x") for row in COHORT],
        ["examples", "slides", "centres", "labels", "stains"],
        "too few labels",
    ),
    "no patients": (
        [row.replace(patient=None, label=None) for row in COHORT],
        BASICS,
        "The patient is unknown for 24 slides",
    ),
    "long names": (
        [slide_row("x" * 900 + c, "y" * 900 + c) for c in "ab"],
        BASICS,
        "alike in colour already",
    ),
}


@pytest.mark.parametrize(("rows", "expected", "words"), SPARSE.values(), ids=SPARSE)
def test_a_sparse_dataset_shows_only_what_can_be_known(show, scratch_dataset, rows, expected, words):
    page = show(scratch_dataset, rows)
    assert sections(page) == expected
    assert words in page.inner_text("body")


def test_masks_lie_on_their_slide_and_can_be_hidden(show, two_centres):
    page = show(two_centres)
    slide, masks = page.locator(".whole").first.locator("img").all()
    assert slide.bounding_box() == masks.bounding_box()
    page.get_by_label("Hide the masks").check()
    assert slide.is_visible()
    assert masks.is_hidden()


def test_damaged_previews_cost_only_their_own_pictures(show, scratch_dataset):
    for slide, name in [("centre-b/slide.tiff", "thumbnail.jpg"), ("centre-d/slide.tiff", "masks.png")]:
        file = scratch_dataset.ledger(slide) / name
        file.write(file.read()[:60])
    page = show(scratch_dataset, Index(scratch_dataset).sorted_rows())
    assert [page.locator(part).count() for part in (".pairs img", ".whole img", ".masks")] == [2, 1, 0]


def test_20000_slides_of_400_centres_make_a_small_page_from_few_reads(show, scratch_dataset, monkeypatch):
    rows = made_up_rows(20_000, 400)
    rows[::10] = [row.replace(flags=["pen"]) for row in rows[::10]]
    rows[777] = rows[777].replace(lab_after=[20, 28, -16, 14, 7, 5])
    rows += [slide_row(f"bad/{i}.svs", status="failed", reason="the file is empty") for i in range(500)]
    previews = scratch_dataset.ledger("centre-b/slide.tiff")
    reads, read = [], Location.read
    with monkeypatch.context() as patch:  # every slide has the same previews
        patch.setattr(Location, "read", lambda place: reads.append(place) or read(previews / place.name))
        report = write_report(scratch_dataset, rows)
    assert len(reads) < 80
    assert report.entry().size < 2.5e6

    page = show(scratch_dataset)
    assert page.evaluate("document.documentElement.scrollHeight") < 10_000
    assert page.locator("#centres tbody tr").count() == 400
    assert page.locator("#furthest b").first.inner_text() == rows[777].slide_id
    assert page.locator("#flagged tbody tr").count() == 2000
    page.click("#failed summary")
    last = page.get_by_text("bad/499.svs")
    last.scroll_into_view_if_needed()
    assert last.is_visible()


def test_real_centres_are_reported(show, data, tmp_path):
    for centre in ("AC", "E2", "KB"):
        shutil.copytree(data / "centres" / centre, tmp_path / "in" / centre)
    page = show(build_dataset(tmp_path / "in", tmp_path / "out", outputs="none"))
    assert "more alike" in page.inner_text("h1.good")
    assert [row[:2] for row in cells(page, "#centres tr.small")] == [["AC", "1"], ["E2", "2"], ["KB", "1"]]
    assert page.locator(".pairs img").count() == 8
