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
import typer
from PIL import Image

import stainops
from stainops.cli import app
from tests.support.commands import finish, start

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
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


@pytest.fixture
def beside_demo(demo, tmp_path, monkeypatch):
    """Work in a folder that holds the demo's dataset, with the `stainops` command on the PATH."""
    shutil.copytree(demo[0] / "demo", tmp_path / "demo", copy_function=os.link)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


@pytest.fixture
def one_thread():
    """Keep torch to one thread, which is faster on busy cores, and keep its draws from leaking out."""
    torch = pytest.importorskip("torch")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


def follow(page):
    """Run a page's examples in order, and return the names that its Python code has defined."""
    names = {}
    for language, code in examples(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), names)
        else:
            ended = subprocess.run(["bash", "-ec", INLINE + code], capture_output=True, text=True)
            assert ended.returncode == 0, f"{code}\n{ended.stderr}"
    return names


@pytest.mark.slow
@pytest.mark.usefixtures("beside_demo")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page != TUTORIAL], ids=lambda page: page.name
)
def test_the_examples_run(page):
    follow(page)


@pytest.mark.slow
@pytest.mark.usefixtures("beside_demo", "one_thread")
def test_the_tutorial_trains_a_model_that_works_at_another_centre():
    names = follow(TUTORIAL)
    train, test = names["train"], names["test"]
    assert {test.tile(number).centre for number in range(len(test))} == {"centre-d"}
    assert "centre-d" not in {train.tile(number).centre for number in range(len(train))}
    assert names["accuracy"] > 0.75 > np.mean(~names["is_tumour"])
    for name in re.findall(r"\]\(pictures/(?!report)(.+?)\.jpg\)", TUTORIAL.read_text("utf-8")):
        assert Image.open(f"{name}.png").size == Image.open(ROOT / f"docs/pictures/{name}.jpg").size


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


def test_the_commands_that_are_shown_exist_and_have_those_options():
    """This covers the blocks that cannot be run, because they need a bucket, a model or real slides."""
    commands = typer.main.get_command(app).commands
    text = "".join(page.read_text("utf-8") for page in PAGES).replace("\\\n", " ")
    shown = re.findall(r"(?m)^stainops ([a-z]+) (.*)", "".join(re.findall(r"(?ms)^```sh.*?^```", text)))
    assert len(shown) > 50
    for name, arguments in shown:
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= known, f"stainops {name} {arguments}"


def test_the_home_page_links_to_every_page():
    linked = set(re.findall(r"\]\(([\w-]+\.md)", (ROOT / "docs/index.md").read_text("utf-8")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")} - {"index.md"}


def test_the_api_page_lists_every_exported_name():
    assert set(stainops.__all__) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/api.md").read_text("utf-8")))


@pytest.mark.slow
def test_the_site_documents_every_name_and_loads_nothing_from_other_hosts(tmp_path):
    browsers = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    subprocess.run(
        [sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True
    )
    for page in tmp_path.rglob("*.html"):
        assert not re.search(r'<(?!a )[^<>]* (src|href)="(https?:)?//', page.read_text("utf-8")), page.name

    requested = []
    with browsers.sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: requested.append(request.url))
        page.route(re.compile("^https?:"), lambda route: route.abort())
        for name in ("tutorial", "api"):
            page.goto((tmp_path / f"{name}.html").as_uri())
        documented = page.locator("h2.doc-heading .doc-object-name").all_inner_texts()
    assert set(stainops.__all__) <= set(documented)
    assert {url.partition(":")[0] for url in requested} - {"data"} == {"file"}
