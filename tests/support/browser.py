"""Fixtures that open a report in headless Chromium."""

import re
import shutil
from pathlib import Path

import pytest

from stainops.report.page import write_report


@pytest.fixture(scope="module")  # no longer: Playwright occupies the thread's event loop
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with playwright.sync_playwright() as driver, driver.chromium.launch(executable_path=chromium) as browser:
        yield browser


@pytest.fixture
def show(browser):
    """Opens a dataset's report, written anew if rows are given, and checks what holds of every report."""
    pages, errors = [], []

    def show(dataset, rows=None, **options):
        if rows is not None:
            write_report(dataset, rows)
        page, root = browser.new_page(offline=True, **options), Path(dataset.root.path).as_uri()
        pages.append(page)
        page.set_default_timeout(120_000)
        page.on("pageerror", errors.append)
        page.on("request", lambda sent: sent.url.startswith(("data:", root)) or errors.append(sent.url))
        page.goto(f"{root}/report.html")
        assert page.evaluate("[...document.links].every(link => document.querySelector(link.hash))")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not re.search(r"\b(nan|NaN|inf|None|undefined|null)\b", page.text_content("main"))
        return page

    yield show
    for page in pages:
        page.close()
    assert not errors
