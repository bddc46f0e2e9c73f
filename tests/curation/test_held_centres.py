"""A centre that the stain check mostly holds is the first news, with a command that keeps just its slides."""

import html
import os
import re
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

from stainops.cli import app
from stainops.curation.review import review
from stainops.errors import SetupError
from stainops.report.findings import held_centres
from stainops.slides.stain_check import FAMILIES, IN_DOUBT
from stainops.synthetic import write_slide
from stainops.synthetic.slides import restain
from tests.support.archives import field, put_slide, table
from tests.support.commands import stainops
from tests.support.datasets import run_here
from tests.support.slide_rows import slide_row

CENTRE = '-St Mary\'s  "*" $HOME & <é>'
FOR_COLOUR = IN_DOUBT + FAMILIES["no eosin"]


def shell_words(command):
    """The arguments that a real shell makes of a command."""
    shell = subprocess.run(["bash", "-c", f"printf '%s\\0' {command}"], capture_output=True, check=True)
    return [os.fsdecode(word) for word in shell.stdout.split(b"\0")[:-1]]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Two of one centre's three slides are held for their colours, and one of another's two."""
    source = tmp_path_factory.mktemp("held") / "in"
    for seed, name in enumerate([f"{CENTRE}/1.tiff", f"{CENTRE}/2.tiff", "york/3.tiff"]):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        write_slide(source / name, restain(field(seed=seed), "trichrome"))
    put_slide(source / CENTRE / "4_PAS.tiff", seed=3)
    put_slide(source / "york/5.tiff", seed=4)
    shutil.copy(source / CENTRE / "1.tiff", source / CENTRE / "copy.tiff")
    return source, run_here(source, source.parent / "my out", outputs="none")


def kept(dest):
    return {slide_id for slide_id, row in table(dest).items() if row["decision"] == "keep"}


def test_the_reports_command_keeps_just_the_slides_that_it_counts(archive):
    source, summary = archive
    dest = source.parent / "my out"
    page = (dest / "report.html").read_text()
    headline = html.unescape(re.search(r"<h1.*?>(.*?)</h1>", page)[1])
    assert headline == f"The stain check holds most slides from {CENTRE} for their colours: 2 of 3."
    command = html.unescape(re.search(r'<code class="command">(.*?)</code>', page)[1])
    assert command == summary.held_centres.command

    with pytest.raises(SetupError, match=r"no centre is named 'York'.*'york'"):
        review(str(dest), keep_centres=[CENTRE, "York"])
    assert not kept(dest)

    assert CliRunner().invoke(app, shell_words(command)[1:], catch_exceptions=False).exit_code == 0
    usable = {slide_id for slide_id, row in table(dest).items() if row["usable"]}
    assert kept(dest) == usable - {"york/5.tiff"} == {f"{CENTRE}/1.tiff", f"{CENTRE}/2.tiff"}
    assert "stain check holds" not in (dest / "report.html").read_text()


@pytest.mark.slow
def test_a_run_says_it_first(archive, tmp_path):
    output = stainops("run", archive[0], tmp_path / "out", "--outputs", "none").stdout
    finding, command, *_ = output.splitlines()
    assert finding.startswith(f"The stain check holds most slides from {CENTRE}")
    stainops(*shell_words(command)[1:])
    assert kept(tmp_path / "out") == {f"{CENTRE}/1.tiff", f"{CENTRE}/2.tiff"}


@pytest.mark.parametrize("centre", ["a b", "it's!", "a\nb\t1", "no\u00a0break é", "`x`\\", "\udcff"])
def test_the_command_survives_a_shell_whatever_the_centres_are_called(centre):
    rows = [slide_row(name, name, held=FOR_COLOUR, has_output=True) for name in ("Leeds", centre)]
    command = held_centres(rows, "/my data").command
    assert command.isprintable()
    options = [word for name in sorted(["Leeds", centre]) for word in ("--keep-centre", name)]
    assert shell_words(command) == ["stainops", "review", "/my data", *options]
