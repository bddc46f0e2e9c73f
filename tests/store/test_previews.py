import io
import pickle
from dataclasses import fields

import numpy as np
import pytest
import shapely
from PIL import Image, ImageColor

from stainops.errors import RejectedError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting
from stainops.slides.annotations import Outlines
from stainops.slides.fitting import assess
from stainops.storage import Location
from stainops.store import previews
from stainops.store.ledger import MASKS
from stainops.store.masks import MaskFractions, read_masks
from stainops.synthetic import CENTRES, render, tissue
from tests.support.marks import PENS, painted, stroke

HE = render(tissue(800, 480, seed=1, mpp=2), CENTRES["centre-a"])
COVER = stroke(HE.shape)


def decoded(content, mode="RGB"):
    return np.asarray(Image.open(io.BytesIO(content)).convert(mode))


@pytest.fixture(scope="module")
def assessment():
    slide = ArraySlide(painted(HE, COVER, PENS["green"]), 2)
    return assess(slide, Fitting(method="ruifrok"), outlines=Outlines(excluded=shapely.box(80, 40, 240, 120)))


@pytest.fixture(scope="module")
def pictures(assessment):
    return previews.pictures(assessment, 800, np.invert)


def test_stored_shares_are_the_means_of_the_masks(assessment, pictures, tmp_path):
    (tmp_path / MASKS).write_bytes(pictures[MASKS])
    shares = read_masks(Location.parse(tmp_path))
    for field in fields(MaskFractions):
        means = getattr(assessment.survey, field.name).reshape(60, 8, 100, 8).mean(axis=(1, 3))
        assert getattr(shares, field.name) == pytest.approx(means, abs=0.04)
    assert shares.outlines(800, 480).excluded.bounds == (80, 40, 240, 120)


def test_the_masks_of_format_1_give_a_section(tmp_path):
    tissue, blood, ink, glass = (255, 0, 0), (0, 0, 255), (0, 255, 255), (0, 0, 0)
    Image.fromarray(np.uint8([[tissue, blood, ink, glass]])).save(tmp_path / MASKS)
    shares = read_masks(Location.parse(tmp_path))
    assert (shares.section.tolist(), shares.ink.tolist()) == ([[1, 1, 0, 0]], [[0, 0, 1, 0]])


def test_before_and_after_show_the_same_places(pictures):
    whole = decoded(pictures[previews.THUMBNAIL]), decoded(pictures[previews.NORMALIZED])
    for before, after in (whole, np.hsplit(decoded(pictures[previews.EXAMPLE]), 2)):
        assert np.median(abs(255.0 - before - after)) < 6


def test_the_overlay_marks_pen_where_it_is_and_leaves_the_slide_visible(pictures):
    layer = decoded(pictures[previews.OVERLAY], "RGBA")
    assert layer.shape[:2] == decoded(pictures[previews.THUMBNAIL]).shape[:2]
    pen = (layer == ImageColor.getcolor(previews.MASK_COLOURS["ink"], "RGBA")).all(axis=-1)
    assert pen.any(axis=0).all()
    assert not pen[stroke(pen.shape, share=0.12) < 0.5].any()
    assert (layer[..., 3] > 0).mean() < 0.1


def test_a_rejected_slide_has_a_picture_that_does_not_travel_with_the_error():
    with pytest.raises(RejectedError) as rejection:
        assess(ArraySlide(HE[..., [1, 0, 2]].copy(), 2), Fitting())
    assert previews.rejected_pictures(rejection.value).keys() == {previews.THUMBNAIL, previews.OVERLAY}
    assert len(pickle.dumps(rejection.value)) < 500
    assert previews.rejected_pictures(RejectedError("fluorescence")) == {}
