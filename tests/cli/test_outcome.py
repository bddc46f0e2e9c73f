"""The end of a run, and the commands that it advises."""

import shlex

import pytest
from typer.testing import CliRunner

from stainops.cli import app
from stainops.errors import SetupError
from tests.support.archives import put_slide, table

BAD = "a/[it's] bad.svs"


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    put_slide(tmp_path / "in/a/good.tiff")
    return tmp_path / "in"


def command(*words, status=0):
    ended = CliRunner().invoke(app, words, catch_exceptions=False)
    assert ended.exit_code == status, ended.output
    return ended.stdout


def run(*options, status=0):
    quick = "--engine=inline", "--method=macenko", "--outputs=none"
    return command("run", "in", "my out", *quick, *options, status=status)


def advised(output):
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  stainops ")]


def test_a_run_says_that_it_worked_and_what_to_do_before_any_nmi(source):
    plain, _, nmi = run("--reference", "built-in").partition("NMI")
    assert plain.startswith("The run worked. 1 slide is ready to use.")
    assert "my out/report.html" in plain
    assert "all centres" in nmi
    [tiles] = advised(plain)
    assert "of 1 slide:" in command(*tiles, "--engine=inline")
    assert run().startswith("The dataset is up to date.")


def test_a_damaged_file_is_set_aside_by_the_printed_command_until_it_is_replaced(source):
    (source / BAD).write_bytes(b"II*\0 damaged")
    output = run(status=1)
    assert output.startswith("The run worked in part: 1 slide failed. 1 slide is ready to use.")
    set_aside = advised(output)[0]
    assert advised(command("status", "my out", status=1)) == [set_aside]
    with pytest.raises(SetupError, match="fits no slide that has failed"):
        command("review", "my out", "--set-aside", "good.tiff")

    command(*set_aside)
    for _ in range(2):
        assert "0 failed, 1 already finished, 1 set aside" in run()
    assert BAD in command("status", "my out")

    run("--redo", BAD, status=1)
    command(*set_aside)
    (source / BAD).write_bytes(b"II*\0 damaged in another way")
    run(status=1)
    command(*set_aside)
    put_slide(source / BAD, seed=1)
    assert run().startswith("The run worked. 2 slides are ready to use.")


def test_an_exclusion_sets_a_failed_file_aside_and_outlasts_its_replacement(source, tmp_path):
    (source / BAD).touch()
    run(status=1)
    (tmp_path / "marks.csv").write_text(f"slide,decision,note\n{BAD},exclude,no consent\n")
    command("review", "my out", "marks.csv")
    run()
    put_slide(source / BAD, seed=1)
    assert "1 done" in run()
    assert table(tmp_path / "my out")[BAD]["held"] == "excluded in review: no consent"


def test_setting_aside_a_damaged_replacement_leaves_the_earlier_output_usable(source, tmp_path):
    run()
    good = (file := source / "a/good.tiff").read_bytes()
    file.write_bytes(good[:100])
    command(*advised(run(status=1))[0])
    for _ in range(2):
        assert "1 slide is ready to use" in run()
    command("status", "my out")
    file.write_bytes(good)
    run()
    row = table(tmp_path / "my out")["a/good.tiff"]
    assert (row["status"], row["usable"]) == ("done", True)
