import pytest

from stainops.pipeline.forecast import forecast
from stainops.settings import Settings
from tests.support.archives import put_long_slide, put_slide, stamps, table
from tests.support.commands import stainops
from tests.support.datasets import run_here


def test_the_forecast_comes_true_and_writes_nothing(tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    for number in range(11):
        put_slide(source / f"{number}.tiff", seed=number % 3)
    put_long_slide(source / "long.tiff", 1)
    (source / "empty.svs").touch()
    for number in range(3):
        put_long_slide(source / f"longer{number}.tiff", 3)

    assert "CPU hours" in stainops("run", source / "0.tiff", dest, "--dry-run").stdout
    expected = forecast(str(source), str(dest), Settings())
    assert not dest.exists()

    run_here(source, dest)
    done = [row for row in table(dest).values() if row["status"] == "done"]
    stored = sum(path.stat().st_size for path in (dest / "slides").rglob("*") if path.is_file())
    assert expected.slides == 16
    assert expected.pixels == pytest.approx(sum(row["width"] * row["height"] for row in done), rel=0.25)
    assert expected.output_bytes == pytest.approx(stored, rel=0.25)

    before = stamps(dest)
    assert forecast(str(source), str(dest), Settings()).slides == 1  # the one that failed
    assert stamps(dest) == before
