import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from shapely.geometry import shape

from stainops.errors import RejectedError, SetupError
from stainops.formats.slide import ArraySlide
from stainops.settings import Fitting
from stainops.slides.annotations import Outlines, fill_area, trace_mask
from stainops.slides.fitting import assess
from stainops.slides.survey import survey
from stainops.synthetic import CENTRES, render, tissue
from tests.support.marks import PENS, painted, stroke

FIELD = np.maximum(tissue(400, 400, seed=1, mpp=2, glass=False), [0.02, 0.12])
HE = render(FIELD, CENTRES["centre-a"])
LEFT, RIGHT = shapely.box(0, 0, 200, 400), shapely.box(200, 0, 400, 400)


@given(st.integers(0, 1000), st.sampled_from([1, 2.5, 16]))
def test_an_area_is_filled_as_shapely_would(seed, downsample):
    rng = np.random.default_rng(seed)
    discs = shapely.buffer(shapely.points(rng.uniform(-10, 50, (6, 2)) * downsample), 12 * downsample)
    area = shapely.union_all(discs[:4]).difference(
        shapely.union_all(shapely.buffer(discs[4:], -6 * downsample))
    )
    y, x = (np.indices((30, 40)) + 0.5) * downsample
    assert np.array_equal(fill_area(area, (30, 40), downsample), shapely.contains_xy(area, x, y))


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_a_mask_comes_back_from_its_geojson(mask):
    height, width = mask.shape
    features = json.loads(json.dumps(Outlines(tissue=trace_mask(mask, 7 * width, 7 * height)).features()))
    read = Outlines.of((f["properties"]["classification"]["name"], shape(f["geometry"])) for f in features)
    assert np.array_equal(fill_area(read.tissue, mask.shape, 7), mask)


def test_features_count_from_the_origin_of_the_bounds():
    (feature,) = Outlines(excluded=RIGHT).features(origin=(150, 20))
    assert shape(feature["geometry"]).bounds == (50, -20, 250, 380)


def test_a_class_that_is_no_mask_is_refused():
    with pytest.raises(SetupError, match=r"'Tumor'.*Tissue, Pen, Ignore\*"):
        Outlines.of([("Tumor", LEFT)])


@pytest.mark.parametrize("outlines", [Outlines(tissue=LEFT), Outlines(excluded=RIGHT), Outlines(pen=RIGHT)])
def test_what_is_drawn_out_is_neither_section_nor_fitted(outlines):
    darkened = render(FIELD * np.where(np.arange(400) < 200, 1, 1.8)[:, None], CENTRES["centre-a"])
    plain, drawn, undrawn = (
        assess(ArraySlide(rgb, 2), Fitting(method="ruifrok"), outlines=given)
        for rgb, given in ((HE, None), (darkened, outlines), (darkened, None))
    )
    assert drawn.survey.section[:, :200].all()
    assert not drawn.survey.section[:, 200:].any()
    assert drawn.profile.p99 == pytest.approx(plain.profile.p99, rel=0.1)
    assert undrawn.profile.p99 != pytest.approx(plain.profile.p99, rel=0.3)


def test_drawn_tissue_overrules_pen_and_glass():
    rgb = painted(HE, stroke(HE.shape), PENS["green"])
    rgb[:150] = CENTRES["centre-a"].white
    seen = survey(ArraySlide(rgb, 2), Outlines(tissue=LEFT))
    assert (seen.section & seen.content)[:, :200].all()
    assert seen.ink[:, 200:].any()


def test_a_slide_that_is_all_excluded_says_so():
    with pytest.raises(RejectedError, match="outside the regions that were excluded"):
        assess(ArraySlide(HE, 2), Fitting(), outlines=Outlines(excluded=LEFT | RIGHT))
