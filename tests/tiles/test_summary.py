"""The summary of an index counts what is in it, and what was left out."""

import pytest

from stainops import write_tiles
from stainops.synthetic import write_slide
from tests.support.archives import field
from tests.support.cohort import read_index
from tests.support.scene import Scene


@pytest.mark.parametrize("target", ["grade", "months,died"])
def test_the_table_agrees_with_the_index(dest, target):
    headings, *rows, total = write_tiles(dest, target=target).table()
    index = read_index(dest).fillna({"split": "none"})
    shown = {(split, centre): [int(n.replace(",", "")) for n in counts] for split, centre, *counts in rows}
    for place, part in index.groupby(["split", "centre"]):
        if target == "grade":
            outcomes = [sum(part.label == label) for label in "12"] + [part.label.isna().sum()] * (
                "no label" in headings
            )
        else:
            outcomes = [part[part.event == event].patient.nunique() for event in (True, False)]
        assert shown.pop(place) == [part.patient.nunique(), part.slide_id.nunique(), len(part), *outcomes]
    assert not shown
    assert total[headings.index("tiles")] == f"{len(index):,}"


def test_tiles_beyond_a_limit_are_counted(dest):
    everything = write_tiles(dest).tiles.total()
    summary = write_tiles(dest, min_sharpness=float(read_index(dest).sharpness.median()))
    assert f"{everything - summary.tiles.total():,} tiles are left out by --min-sharpness" in " ".join(
        summary.notices
    )


def test_a_coarse_slide_is_not_enlarged_unless_that_is_asked_for(tmp_path):
    scene = Scene(tmp_path)
    scene.put("fine.tif", 0)
    write_slide(scene.source / "coarse.tif", field(seed=1), mpp=2)
    scene.run(outputs="none")
    assert list(scene.tiles(size=128, mpp=0.5, focus_samples=0).index) == ["fine.tif"]
    assert any("coarse.tif" in notice and "--max-enlargement" in notice for notice in scene.summary.notices)
    assert set(scene.tiles(max_enlargement=4).index) == {"coarse.tif", "fine.tif"}
