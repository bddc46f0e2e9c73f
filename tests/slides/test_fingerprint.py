import base64
import io
from functools import cache

import numpy as np
import pytest
from PIL import Image

from stainops.formats.slide import ArraySlide
from stainops.slides import fingerprint as grouping
from stainops.slides.fingerprint import LANDMARK, agreement, decode_landmarks, find_rescans, fingerprint
from stainops.slides.opening import open_slide
from stainops.slides.survey import survey
from stainops.storage import Location
from stainops.synthetic import CENTRES, render, tissue, write_slide
from tests.support.archives import table
from tests.support.datasets import run_here


@cache
def section(seed):
    return tissue(480, 360, seed=seed, mpp=2)


def of_pixels(rgb, mpp=2.0):
    return fingerprint(survey(ArraySlide(np.ascontiguousarray(rgb), mpp)))


def of_file(path):
    return fingerprint(survey(open_slide([Location.parse(path).entry()])))


def encoded(found):
    return base64.b64encode(found.tobytes()).decode()


@pytest.fixture(scope="module")
def cohort():
    return {str(seed): of_pixels(render(section(seed), CENTRES["centre-a"])) for seed in range(3)}


@pytest.mark.parametrize("turn", [None, *Image.Transpose])
def test_a_rescan_is_found_in_another_colour_scale_area_and_pose(cohort, turn):
    scan = Image.fromarray(render(section(0), CENTRES["centre-b"], seed=9)[30:, :-50]).resize((344, 264))
    (scan if turn is None else scan.transpose(turn)).save(file := io.BytesIO(), "JPEG", quality=60)
    rescan = of_pixels(np.array(Image.open(file)), 2.5)
    assert len(rescan) <= 1024
    assert find_rescans(cohort | {"rescan": rescan}, {"0": "p1", "rescan": "p2"}) == [["0", "rescan"]]


def test_cores_of_one_outline_are_not_rescans():
    y, x = np.mgrid[:160, :600]
    core = (abs(y - 80 - 25 * np.sin(x / 40)) < 35 + 12 * np.sin(x / 9))[..., None]
    fields = (np.maximum(tissue(600, 160, seed=seed, mpp=2, glass=False), [0.05, 0.3]) for seed in range(4))
    prints = [of_pixels(render(field * core, CENTRES["centre-a"])) for field in fields]
    assert all(prints)
    assert find_rescans(dict(zip("abcd", prints, strict=True))) == []


@pytest.mark.parametrize("side", [0, 1, 3, 200])
def test_what_has_no_pattern_has_no_fingerprint(side):
    rgb = np.full((300, 300, 3), 240, np.uint8)
    rgb[50 : 50 + side, 50 : 50 + side] = 200, 120, 180
    assert of_pixels(rgb) is None
    assert find_rescans({"a": None, "b": None}) == []


def test_slides_of_different_patients_need_more_evidence(cohort):
    prints = {"a": cohort["0"], "b": encoded(decode_landmarks(cohort["0"])[:12])}
    assert find_rescans(prints) == find_rescans(prints, {"a": "007", "b": "007"}) == [["a", "b"]]
    assert find_rescans(prints, {"a": "007", "b": "008"}) == []


def test_landmarks_that_look_alike_must_also_lie_alike(cohort):
    found = decode_landmarks(cohort["0"]).copy()
    found["code"] = np.roll(found["code"], 1)
    assert find_rescans({"a": cohort["0"], "b": encoded(found)}) == []


def test_few_pairs_are_compared_even_among_many_rescans(monkeypatch):
    rng = np.random.default_rng(0)
    slides = np.frombuffer(rng.bytes(3000 * 64 * LANDMARK.itemsize), LANDMARK).reshape(-1, 64).copy()
    slides[:300] = slides[0]
    slides["code"][:300] ^= np.uint64(1) << rng.integers(61, size=(300, 64)).astype(np.uint64)
    compared, compare = [], agreement
    monkeypatch.setattr(grouping, "agreement", lambda *pair: compared.append(pair) or compare(*pair))
    ids = [f"{number:04}" for number in range(len(slides))]
    assert find_rescans(dict(zip(ids, map(encoded, slides), strict=True))) == [ids[:300]]
    assert len(compared) < 400


@pytest.mark.slow
def test_real_twins_are_rescans_and_other_cases_are_not(data):
    twins = [*data.glob("slides/CMU-1-Small-Region.*"), data / "slides/CMU-1-Small-Region_dicom/694709.dcm"]
    scanners = list(data.glob("scanners/*"))
    others = [*data.glob("centres/*/*"), *sorted(data.glob("overviews/he/*"))[::20]]
    prints = {str(path): of_file(path) for path in [*twins, *scanners, *others]}
    assert all(prints.values())
    assert find_rescans(prints) == [sorted(map(str, scanners)), sorted(map(str, twins))]


def test_a_run_names_the_first_scan_of_each_physical_slide(tmp_path):
    (tmp_path / "in").mkdir()
    for name, seed, centre in [("a", 0, "centre-a"), ("b", 1, "centre-a"), ("rescan", 0, "centre-b")]:
        write_slide(tmp_path / f"in/{name}.tiff", render(section(seed), CENTRES[centre]), mpp=2)
    run_here(tmp_path / "in", tmp_path / "out", outputs=())
    rows = table(tmp_path / "out").values()
    assert [(row["same_glass_as"], row["duplicate_of"]) for row in rows] == [
        ("a.tiff", None),
        (None, None),
        ("a.tiff", None),
    ]
