"""`stainops compare`."""

from collections import defaultdict

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.errors import SetupError
from stainops.report.compare import (
    APPEARANCE_HEADINGS,
    CELL,
    FIT_HEADINGS,
    GAP,
    LINE,
    MARGIN,
    METHODS,
    compare_methods,
    load_references,
    sampling_order,
)
from stainops.stains.metrics import nmi
from stainops.storage import Location
from stainops.synthetic import CENTRES
from tests.support.archives import field

NAMES = ["none", *METHODS, "tones", "structures", "p99", "reinhard"]


def put(path, rgb):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(rgb).save(path)
    return path


def compare(*arguments):
    """Run the command. Return its tables by method and heading, and all of its output."""
    result = CliRunner().invoke(app, ["compare", *map(str, arguments)], catch_exceptions=False)
    table = defaultdict(dict)
    for name, *cells in filter(None, map(str.split, result.stdout.splitlines())):
        if name in NAMES:
            table[name].update(zip(FIT_HEADINGS if table[name] else APPEARANCE_HEADINGS, cells, strict=True))
    return table, result.output


@pytest.mark.slow
def test_methods_are_scored_and_drawn_and_bad_slides_are_named(tmp_path):
    source, sheet = tmp_path / "source", tmp_path / "sheet.png"
    for centre in CENTRES:
        put(source / centre / "é [1].png", field(centre))
    put(source / "blank.png", np.full((300, 300, 3), 250, np.uint8))
    (source / "empty.svs").touch()
    table, output = compare(source, "--sheet", sheet)

    assert "4 of 6 slides" in output
    assert "Left out blank.png: blank" in output
    assert "Left out empty.svs: the file is empty" in output
    assert list(table) == [name for name in NAMES if name != "tones"]
    nmis = [nmi(image[image.mean(axis=-1) < 225]) for image in map(field, CENTRES)]
    assert float(table["none"]["NMI CV"]) == pytest.approx(np.std(nmis) / np.mean(nmis), rel=0.25)
    for measure in ("spread", "nuclei"):
        assert float(table["sg-l1"][measure]) < float(table["none"][measure]) / 3
    assert 0 < float(table["sg-l1"]["drift"]) < 0.3
    assert float(table["sg-l1"]["structure"]) > 0.95
    assert int(table["ruifrok"]["flagged"]) > int(table["sg-l1"]["flagged"]) == 0

    with Image.open(sheet) as picture:
        pixels = np.array(picture)
    top, step = MARGIN + 2 * LINE, LINE + CELL
    scanned, normalized = (
        [pixels[top + row * step :, left:][:150, :150].mean(axis=(0, 1)) for row in range(len(CENTRES))]
        for left in (MARGIN, MARGIN + CELL + GAP)
    )
    assert np.ptp(normalized, axis=0).max() < np.ptp(scanned, axis=0).max() / 2


def test_one_small_image_shows_no_figure_that_it_cannot_give(tmp_path):
    image, target = (
        put(tmp_path / "one.png", field()[:200, :200]),
        put(tmp_path / "target.png", field("centre-b")),
    )
    table, _ = compare(image, "--sheet", tmp_path / "sheet.png", "--reference", target, "--match", "p99")
    assert list(table)[-3:] == ["tones", "structures", "reinhard"]
    assert [table["sg-l1"][name] for name in ("NMI CV", "spread", "drift")] == ["-"] * 3


def test_the_example_is_what_the_python_functions_give(tmp_path):
    image = field("centre-c")[:200, :200]
    slides = sampling_order(Location.parse(put(tmp_path / "one.png", image)), "folder", 0)
    (trial,) = compare_methods(slides, 1, load_references(None), 0, print)
    for name, method, match in [
        ("scan", "scan", None),
        ("p99", "sg-l1", "p99"),
        ("reinhard", "sg-l1", "reinhard"),
    ]:
        expected = stainops.normalize(image, stainops.fit(image, method), match=match)
        assert (trial.results[name].example == expected).all()


def test_a_large_centre_does_not_crowd_out_small_ones(tmp_path):
    for name in [*(f"large/{number}.svs" for number in range(30)), "small/1.svs", "tiny/1.svs"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    order = [slide.id for slide in sampling_order(Location.parse(tmp_path), "folder", 0)]
    assert len(set(order)) == 32
    assert {name.split("/")[0] for name in order[:3]} == {"large", "small", "tiny"}
    with pytest.raises(SetupError, match="nothing to compare"):
        compare(tmp_path, "--sheet", tmp_path.with_suffix(".png"))


def test_the_sheet_is_never_written_into_the_source(tmp_path):
    slide = put(tmp_path / "one.png", field())
    before = slide.read_bytes()
    for source, sheet in [
        (tmp_path, tmp_path / "sheet.png"),
        (slide, slide),
        (slide, tmp_path / "sheet.svs"),
    ]:
        with pytest.raises(SetupError, match="give --sheet"):
            compare(source, "--sheet", sheet)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
