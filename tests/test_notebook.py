"""What a profile, a slide, a dataset and a run's summary show in a notebook, and print elsewhere."""

import base64
import io
import re
import shutil

import numpy as np
import pytest
from PIL import Image

import stainops
from stainops import notebook
from stainops.errors import SetupError
from tests.support.archives import put_slide
from tests.support.datasets import run_here

CENTRE = "<i>$a & 'b'$"
SLIDE = f"{CENTRE}/a.tiff"


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    folder = tmp_path_factory.mktemp("notebook")
    put_slide(folder / "source" / SLIDE)
    put_slide(folder / "source/b/b.tiff", "centre-b", seed=1)
    (folder / "source/b/<i>.svs").write_bytes(b"II*\0damaged")
    (folder / "table.csv").write_text("slide,patient,label\na.tiff,p1,<i>one\nb.tiff,p2,two\n")
    summary = run_here(folder / "source", folder / "dest", table=folder / "table.csv", method="macenko")
    stainops.write_tiles(folder / "dest", size=64)
    return folder / "dest", summary


def pictures(value):
    encoded = re.findall(r'base64,([^"]+)"', value._repr_html_())
    return [np.array(Image.open(io.BytesIO(base64.b64decode(text))), float) for text in encoded]


def test_a_profile_shows_the_colours_of_its_stains():
    matrix = np.array([[0.6, 0], [0.8, 0.8], [0, 0.6]]) + 1e-4
    profile = stainops.StainProfile(matrix=matrix, white=[240, 241, 242], p99=[1, 0.5])
    assert re.findall(r"background:#(\w+)", profile._repr_html_()) == ["5a40ff", "ff405a", "f0f1f2"]


def test_users_text_is_escaped(ran):
    dest, summary = ran
    for value in (summary, stainops.open_slide(dest, SLIDE), stainops.TileDataset(dest)):
        assert "<i>" not in value._repr_html_()
        assert "&lt;i&gt;" in value._repr_html_()


def test_a_summary_names_its_failures_and_shows_each_centre_before_and_after(ran):
    _, summary = ran
    assert "left work undone" in summary._repr_html_()
    assert "b/&lt;i&gt;.svs" in summary._repr_html_()
    assert repr(summary) == "<Summary: 2 done, 0 rejected, 1 failed, 0 already finished>"
    a, a_after, b, b_after = (picture.mean((0, 1)) for picture in pictures(summary))
    assert np.linalg.norm(a_after - b_after) < 0.5 * np.linalg.norm(a - b)


def test_a_slide_shows_its_normalised_overview_and_survives_without_previews(ran, tmp_path):
    dest = shutil.copytree(ran[0], tmp_path / "dest")
    slide = stainops.open_slide(dest, SLIDE)
    _, normalized, _, *tiles = pictures(slide)
    np.testing.assert_allclose(normalized.mean((0, 1)), slide.normalized[0][:].mean((1, 2)), atol=2)
    assert len(tiles) == 2
    assert "400 x 300 px" in repr(slide)
    for preview in dest.glob("ledger/slides/*/*.jpg"):
        preview.write_bytes(b"damaged")
    assert not pictures(slide)
    assert "haematoxylin" in slide._repr_html_()


@pytest.mark.parametrize("output", ["normalized", "scaled"])
def test_showing_a_dataset_changes_none_of_its_draws(ran, output):
    shown, unseen = (stainops.TileDataset(ran[0], output=output, augment=True) for _ in range(2))
    assert len(pictures(shown)) == 6
    assert all(np.array_equal(shown[n][0], unseen[n][0]) for n in range(len(shown)))


def test_a_dataset_prints_a_summary_and_its_items_can_be_normalised(ran):
    tiles = stainops.TileDataset(ran[0], output="raw")
    assert str(tiles).endswith(
        f": {len(tiles)} tiles (64 px, raw) from 2 slides, 2 patients, 2 centres; classes '<i>one', 'two'>"
    )
    image, label = stainops.normalize(
        tiles[0], stainops.open_slide(ran[0], tiles.tile(0).slide_id).record.profile
    )
    expected, expected_label = stainops.TileDataset(ran[0])[0]
    assert np.array_equal(image, expected)
    assert label == expected_label


def test_open_slide_says_what_to_do_with_a_slides_own_file():
    with pytest.raises(SetupError, match=r"needs a dataset .* 'x\.svs'.* stainops\.fit"):
        stainops.open_slide("x.svs")


def test_a_long_table_is_cut_short():
    table = notebook.table(["n"], [[n] for n in range(5000)])
    assert table.count("<tr") == notebook.MAX_ROWS + 1
    assert "and 4,988 more" in table
