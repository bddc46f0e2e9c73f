import logging
import shutil

import pytest
from typer.testing import CliRunner

from stainops.cli import app
from stainops.errors import SetupError
from stainops.pipeline.forecast import forecast
from stainops.settings import Settings
from tests.support.archives import put_long_slide, put_slide, stamps, table
from tests.support.datasets import run_here


def test_the_forecast_comes_true_and_writes_nothing(tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    for number in range(11):
        put_slide(source / f"{number}.tiff", seed=number % 3)
    put_long_slide(source / "long.tiff", 1)
    (source / "empty.svs").touch()
    for number in range(3):
        put_long_slide(source / f"longer{number}.tiff", 3)

    assert "CPU hours" in CliRunner().invoke(app, ["run", f"{source}/0.tiff", str(dest), "--dry-run"]).stdout
    expected = forecast(str(source), str(dest), Settings(method="macenko"))
    assert not dest.exists()

    run_here(source, dest, method="macenko")
    done = [row for row in table(dest).values() if row["status"] == "done"]
    stored = sum(path.stat().st_size for path in (dest / "slides").rglob("*") if path.is_file())
    assert expected.slides == 16
    assert expected.pixels == pytest.approx(sum(row["width"] * row["height"] for row in done), rel=0.25)
    assert expected.output_bytes == pytest.approx(stored, rel=0.25)

    before = stamps(dest)
    assert forecast(str(source), str(dest), Settings(method="macenko")).slides == 1  # the one that failed
    assert stamps(dest) == before


def test_a_run_says_what_it_will_write_and_starts_only_if_the_disk_can_hold_it(tmp_path, monkeypatch, caplog):
    def run(dest, free, **settings):
        usage = shutil.disk_usage(tmp_path)._replace(free=int(free))
        with monkeypatch.context() as patch:
            patch.setattr(shutil, "disk_usage", lambda path: usage)
            return run_here(tmp_path / "in", tmp_path / dest, method="macenko", **settings)

    caplog.set_level(logging.INFO, "stainops")
    put_long_slide(tmp_path / "in/a.tiff", 2)
    run("roomy", 1e12)
    assert "Writing concentrations and normalized: about" in caplog.text
    assert "sample" not in caplog.text
    needed = sum(path.stat().st_size for path in (tmp_path / "roomy/slides").rglob("*") if path.is_file())

    with pytest.raises(SetupError, match="make room"):
        run("tight", needed / 2)
    assert not (tmp_path / "tight/dataset.json").exists()
    assert run("tight", needed / 2, outputs="tiff").succeeded
    assert run("enough", needed).succeeded
    # What is stored already takes no more room, nor does what replaces it.
    assert run("roomy", needed / 2, outputs="concentrations,normalized,tiff").succeeded
    put_long_slide(tmp_path / "in/a.tiff", 1)
    assert run("enough", needed / 4).ended
