"""The demo, and the examples of the docs on what it writes."""

import doctest
import os
import pty
import re
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import stainops
from tests.support.commands import finish, start

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# The demo has shown that Ray works, and the engines write the same.
INLINE = 'stainops() { [[ $1 != run ]] || set -- "$@" --engine=inline; command stainops "$@"; }\n'


def examples(page):
    return re.findall(r"(?ms)^```(python|sh)\n(.*?)^```", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The folder that the demo ran in, its output, and what it showed on a terminal meanwhile."""
    folder = tmp_path_factory.mktemp("demo")
    screen, terminal = pty.openpty()
    run = start("demo", "demo", cwd=folder, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    shown = []

    def watch():
        with suppress(OSError):
            shown.extend(iter(lambda: os.read(screen, 65536), b""))

    threading.Thread(target=watch, daemon=True).start()
    return folder, finish(run).stdout, b"".join(shown)


@pytest.mark.slow
def test_the_demo_shows_progress_and_ends_with_a_table_and_a_picture(demo):
    folder, output, shown = demo
    assert b"slides finished" in shown
    assert "12 done, 0 rejected, 0 failed" in output
    overall = next(line for line in output.splitlines() if "all centres" in line).split()
    assert float(overall[-1]) < float(overall[-4]) / 2
    assert Image.open(folder / "demo/before-after.png").width > 600


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, demo, tmp_path, monkeypatch):
    shutil.copytree(demo[0] / "demo", tmp_path / "demo", copy_function=os.link)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            ended = subprocess.run(["bash", "-ec", INLINE + code], capture_output=True, text=True)
            assert ended.returncode == 0, f"{code}\n{ended.stderr}"


@pytest.fixture(scope="module")
def indexed_demo(demo, tmp_path_factory):
    dest = shutil.copytree(
        demo[0] / "demo", tmp_path_factory.mktemp("indexed") / "demo", copy_function=os.link
    )
    stainops.write_tiles(dest, size=224)
    return dest


@pytest.mark.slow
@pytest.mark.parametrize("name", stainops.__all__)
def test_each_exported_name_has_an_example_that_gives_what_it_shows(
    name, indexed_demo, tmp_path, monkeypatch
):
    text = getattr(stainops, name).__doc__
    if "facebook/" in text and not os.environ.get("STAINOPS_TEST_MODELS"):
        pytest.skip("needs facebook/dinov2-small in the Hugging Face cache: set STAINOPS_TEST_MODELS")
    shutil.copytree(indexed_demo, tmp_path / "demo", copy_function=os.link)
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(text, {"stainops": stainops, "np": np}, name, None, None)
    assert any(step.want for step in example.examples)
    assert not doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example).failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"
