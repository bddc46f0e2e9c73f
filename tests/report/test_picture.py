import shutil
from pathlib import Path

import numpy as np
import pytest

from stainops.report.picture import WIDTH, before_after
from stainops.store.index import Index
from stainops.store.previews import typical_crop
from tests.support.archives import put_slide
from tests.support.datasets import build_dataset
from tests.support.slide_rows import slide_row


def drawn(dataset):
    return np.asarray(before_after(dataset, Index(dataset).sorted_rows()))


def panel_colours(picture):
    """Return the mean colours in a picture of two centres, as (before or after, left or right, RGB)."""
    return np.array(
        [[picture[y : y + 200, x : x + 400].mean(axis=(0, 1)) for x in (160, 700)] for y in (100, 410)]
    )


def assert_drawn_together(picture):
    before, after = panel_colours(picture)
    assert before[0].sum() + 100 < before[1].sum()  # the dark centre, then the pale one
    assert np.linalg.norm(after[0] - after[1]) < np.linalg.norm(before[0] - before[1]) / 3


def test_centres_differ_above_and_agree_below(two_centres):
    assert_drawn_together(drawn(two_centres))


def test_without_outputs_the_picture_is_the_same_and_outlives_the_sources(two_centres, tmp_path):
    for centre in ("centre-b", "centre-d"):
        put_slide(tmp_path / f"in/{centre}/slide.tiff", centre)
    dataset = build_dataset(tmp_path / "in", tmp_path / "out", outputs="none")
    assert np.abs(drawn(dataset).astype(int) - drawn(two_centres)).max() <= 3
    shutil.rmtree(tmp_path / "in")
    assert_drawn_together(drawn(dataset))


@pytest.mark.parametrize("centres", [[], ["Zürich\n東京"], [f"{i}{'long ' * 50}" for i in range(30)]])
def test_any_centres_give_a_picture_even_with_nothing_to_read(two_centres, centres):
    picture = before_after(two_centres, [slide_row(str(i), centre) for i, centre in enumerate(centres)])
    assert picture.width == WIDTH
    assert np.asarray(picture)[:, -15:].min() == 255  # no name runs off the edge


def test_a_preview_shows_one_tile_twice_in_tens_of_kilobytes(two_centres):
    ledger = two_centres.ledger.slide(two_centres.record("centre-b/slide.tiff").key)
    before, after = (np.asarray(tile.convert("L")).ravel() for tile in typical_crop(ledger))
    assert np.corrcoef(before, after)[0, 1] > 0.9
    assert after.mean() > before.mean() + 10
    assert sum(path.stat().st_size for path in Path(ledger.path).iterdir()) < 400_000
