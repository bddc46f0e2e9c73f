import logging
import re
import shutil

import numpy as np
import pytest
from PIL import Image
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


def test_the_time_on_the_clock_follows_the_cpus_at_hand(tmp_path):
    for number in range(2):
        put_slide(tmp_path / f"in/{number}.tiff", seed=number)
    places = str(tmp_path / "in"), str(tmp_path / "out")
    inline = forecast(*places, Settings(method="macenko", engine="inline", workers=8))
    assert (inline.cpus, inline.clock_seconds) == (1, pytest.approx(inline.cpu_seconds))
    cluster = forecast(*places, Settings(method="macenko", address="auto", workers=2))
    assert cluster.clock_seconds == pytest.approx(cluster.cpu_seconds / 2 + 10)  # Ray takes 10 s to start.
    printed = CliRunner().invoke(app, ["run", *places, "--dry-run", "--engine=inline"]).stdout
    assert re.search(r"hours on the clock, with 1 CPU +\S+ \(under a minute\)", printed)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_the_size_that_a_run_of_patches_announces_is_true(data, tmp_path, caplog, suffix):
    for number, crop in enumerate(sorted(data.glob("centres/*/*"))[::8]):
        (folder := tmp_path / f"in/slide{number}").mkdir(parents=True)
        pixels = np.asarray(Image.open(crop).convert("RGB"))
        for y, x in 96 * np.array(list(np.ndindex(4, 4))):
            Image.fromarray(pixels[y : y + 96, x : x + 96]).save(folder / f"{y}-{x}.{suffix}")
    caplog.set_level(logging.INFO, "stainops")
    run_here(tmp_path / "in", tmp_path / "out", group_patches="folder", method="macenko")
    announced = float(re.search(r"about ([\d.]+) MB", caplog.text)[1])
    stored = sum(path.stat().st_size for path in (tmp_path / "out/slides").rglob("*") if path.is_file())
    assert announced == pytest.approx(stored / 1e6, rel=0.25)
