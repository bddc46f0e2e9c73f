import math

import numpy as np
import pytest
import shapely

from stainops.errors import SetupError
from stainops.slides.annotations.drawing import areas_by_class
from stainops.slides.annotations.formats import read_drawing
from stainops.storage import Location
from tests.support.drawings import aperio, asap, freehand, geojson, layer, ndpa, region, square, stroke
from tests.support.slide_files import opened, picture
from tests.support.slide_files.ndpi import write_ndpi


def arc(turn):
    """Part of a circle with a radius of 100."""
    return [(100 * math.cos(a), 100 * math.sin(a)) for a in np.linspace(0, 2 * math.pi * turn, 200)]


def areas(drawing):
    return {label: shape.area for label, shape in areas_by_class(drawing.areas).items()}


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.xml"):
        (tmp_path / name).write_text(content)
        return read_drawing(Location.parse(tmp_path / name).entry())

    return read


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.geojson", lambda path: geojson(stroke("LineString", path))),
        ("a.xml", lambda path: aperio(layer(region(path), name="Tumor"))),
        ("a.ndpa", lambda path: ndpa(("Tumor", *freehand(path, closed=0)))),
    ],
)
def test_a_line_is_an_outline_only_if_it_is_nearly_closed(read, name, write):
    assert areas(read(write(arc(0.92)), name)) == {"Tumor": pytest.approx(math.pi * 100**2, rel=0.01)}
    (mark,) = read(write(arc(0.89)), name).annotations
    assert mark.is_mark
    assert mark.shape.contains(shapely.Point(0, 0))


def test_arrows_are_skipped_and_points_are_marks(read):
    arrow = stroke("LineString", [(0, 0), (9, 9)], metadata={"arrowhead": ">"})
    drawing = read(geojson(arrow, stroke("Point", (3, 4)), stroke("MultiPoint", [(1, 1), (5, 5)])), "a.json")
    assert (drawing.skipped, len(drawing.marks), drawing.areas) == (1, 2, [])


@pytest.mark.parametrize(
    ("lesion", "other", "x", "expected", "marks"),
    [
        ("Tumor", "None", 10, {"Tumor": 9600}, 0),
        ("metastases", "normal", 85, {"metastases": 9700}, 0),
        ("_1", "None", 200, {"Tumor": 10000}, 1),
        ("tumour", "None", 95, {"tumour": 10000}, 1),
        ("Tumor", "normal", 200, {"Tumor": 10000, "normal": 400}, 0),
        ("Stroma", "None", 10, {"Stroma": 9600, "unclassified": 400}, 0),
        ("None", "None", 10, {"unclassified": 10000}, 0),
    ],
)
def test_asap_groups_none_and_normal_are_holes_in_lesions(read, lesion, other, x, expected, marks):
    drawing = read(asap((lesion, square(0, 0, 100)), (other, square(x, 10, 20))))
    assert (areas(drawing), len(drawing.marks)) == (expected, marks)


@pytest.mark.parametrize(
    ("name", "value", "text", "attribute", "expected"),
    [
        ("A", "B", "C", "D", "A"),
        ("", "B", "C", "D", "B"),
        (" ", "", "C", "D", "C"),
        ("", "", "", "D", "D"),
        ("", "", "", "Description", "layer 7"),
    ],
)
def test_aperio_classes(read, name, value, text, attribute, expected):
    drawn = layer(region(square(0, 0, 10), text=text, value=value), name=name, attribute=attribute, number=7)
    assert areas(read(aperio(drawn))) == {expected: 100}


def test_aperio_shapes(read):
    shapes = (
        region([(0, 0), (30, 10)], 1, "corners"),
        region(square(0, 20, 10), 1, "rectangle"),
        region([(100, 0), (110, 0), (100, 10)], 1, "reshaped"),
        region([(240, 20), (200, 0)], 2, "ellipse"),
        *(region([(0, 0), (99, 99)], kind, "ruler or arrow") for kind in (3, 4)),
    )
    drawing = read(aperio(layer(*shapes)))
    ellipse = pytest.approx(math.pi * 20 * 10, rel=0.001)
    assert areas(drawing) == {"corners": 300, "rectangle": 100, "reshaped": 50, "ellipse": ellipse}
    assert (drawing.skipped, drawing.marks) == (2, [])


def test_a_negative_region_cuts_only_its_own_layer(read):
    tumour = layer(region(square(10, 10, 20), negative=1), region(square(0, 0, 50)), name="tumour")
    stroma = layer(region(square(0, 0, 100)), name="stroma")
    assert areas(read(aperio(stroma, tumour))) == {"tumour": 2100, "stroma": 7900}


def test_ndpa_is_placed_by_the_offset_and_each_axis_of_the_resolution(read, tmp_path):
    """A pixel is 250 nm wide and 250 / 1.01 high, and the scan's centre is at (256, 128)."""
    path = write_ndpi(tmp_path / "a.ndpi", {0: picture(512, 256)}, offset=(9_000_000, -400_000), stretch=1.01)
    content = ndpa(
        ("box", *freehand(square(9_000_000, -400_000, 25_000))),
        ("", "circle", "<x>8975000</x><y>-400000</y><radius>2500</radius>"),
        ("pin", "pin", "<x>9000250</x><y>-400000</y>"),
        ("ruler", "linearmeasure", "<x1>0</x1><y1>0</y1><x2>9</x2><y2>9</y2>"),
    )
    drawing = read(content, "a.ndpi.ndpa").in_pixels(None, lambda: opened(path))
    assert {label: shape.bounds for label, shape, _ in drawing.annotations} == {
        "box": pytest.approx((256, 128, 356, 229)),
        "unclassified": pytest.approx((146, 117.9, 166, 138.1)),
        "pin": pytest.approx((257, 128, 257, 128)),
    }
    write_ndpi(path := tmp_path / "b.ndpi", {0: picture(512, 256)})
    with pytest.raises(SetupError, match="scanner's own NDPI"):
        read(content, "b.ndpi.ndpa").in_pixels(None, lambda: opened(path))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (aperio(layer(region(square(0, 0, 9), "Polygon"))), "unknown type 'Polygon'"),
        (ndpa(("a", "circle", "<x>1</x><y>1</y>")), "'radius' is missing"),
        (ndpa(("a", *freehand(square(0, 0, 9)))).replace("nanometers", "pixels"), "in 'pixels'"),
    ],
    ids=range(3),
)
def test_what_is_not_understood_is_refused(read, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(content)
