"""A slide is flagged while its scale disagrees with its nuclei, or with its centre."""

import shutil

import pytest

from stainops.curation.verify import verify
from stainops.store.dataset import Dataset
from stainops.store.memory.scale_flags import with_scale_flags
from stainops.store.tables import SlideRow
from stainops.synthetic import write_slide
from tests.support.archives import field
from tests.support.scene import Scene


def row(pixels, mpp=0.5, centre="leeds", **fields):
    return SlideRow.model_construct(nucleus_width=pixels, mpp=mpp, centre=centre, has_output=True, **fields)


def flagged(*rows):
    return [number for number, row in enumerate(with_scale_flags(rows)) if "scale" in row.flags]


def test_implausible_nuclei_are_flagged_and_unknown_ones_are_not():
    assert flagged(row(10), row(10, 0.5 * 2.54), row(10, 0.5 / 2.54), row(None), row(10, None)) == [1, 2]


def test_a_slide_is_compared_in_microns_with_enough_others_of_its_own_centre():
    usual, small = [row(13), row(13), row(26, 0.25), row(26, 0.25)], row(6)
    assert flagged(*usual, small) == [4]
    assert flagged(*usual[1:], small) == []
    assert flagged(*usual, small.replace(centre="york")) == []


def test_many_wrong_scales_do_not_put_a_right_one_in_doubt():
    assert flagged(row(10), *[row(10, 1.27)] * 5) == [1, 2, 3, 4, 5]


def test_the_flag_is_derived_afresh_and_leaves_other_flags_alone():
    [once] = with_scale_flags([row(10, 1.27, flags=["pen"], amounts={"pen": 0.1})])
    assert (once.flags, once.amounts) == (["pen", "scale"], {"pen": 0.1, "scale": 12.7})
    assert with_scale_flags([once]) == [once]
    [corrected] = with_scale_flags([once.replace(mpp=0.5)])
    assert (corrected.flags, corrected.amounts) == (["pen"], {"pen": 0.1})


@pytest.fixture
def scene(tmp_path):
    scene = Scene(tmp_path)
    scene.put("right.tiff", 0)
    write_slide(scene.source / "wrong.tiff", field("centre-a", 1), mpp=0.5 * 2.54)
    return scene


def test_a_run_flags_a_wrong_scale_until_a_table_corrects_it(scene, caplog):
    scene.run(outputs="normalized")
    assert scene.column("flags") == {"right.tiff": [], "wrong.tiff": ["scale"]}
    assert all(scene.column("usable").values())
    assert "The scale of wrong.tiff may be wrong: a nucleus would be" in caplog.text
    assert "Give the true mpp in the table" in (scene.dest / "report.html").read_text()

    dataset = Dataset.open(scene.dest)
    assert scene.is_whole()
    shutil.rmtree(dataset.ledger.slide(dataset.record("wrong.tiff").key).path)
    (scene.dest / "slides.parquet").unlink()
    assert not any(found.repair_error for found in verify(dataset, repair=True))
    assert scene.run().ended == []
    assert scene.is_whole()
    assert scene.column("flags")["wrong.tiff"] == ["scale"]
    assert "The scale of wrong.tiff may be wrong; give" in caplog.text

    assert scene.run(table=scene.csv("slide,mpp", "wrong.tiff,0.5")).ended == []
    assert scene.column("flags") == {"right.tiff": [], "wrong.tiff": []}


def test_the_width_is_stored_in_resampled_pixels(scene):
    scene.run(mpp=2, outputs="none")
    assert scene.column("flags") == {"right.tiff": [], "wrong.tiff": ["scale"]}
    assert 4.4 <= scene.column("nucleus_width")["right.tiff"] * 2 <= 7
