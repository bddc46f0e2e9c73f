import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stainops.archive.patches.source import list_patches
from stainops.archive.patches.table import read_patch_table
from stainops.errors import SetupError
from stainops.formats.slide import Box, Mosaic, MosaicSlide
from stainops.storage import Location


def read(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    return read_patch_table(Location.parse(tmp_path / "t.csv"), Location.parse(tmp_path))


def listed(tmp_path, text, *files):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"x")
    return list_patches(Location.parse(tmp_path), read(tmp_path, text).patches)


def test_a_slide_has_what_its_rows_agree_on(tmp_path):
    text = "patch,slide,patient,label,grade,x\na,s,p,yes,2,0\nb,s,,no,2,9\nc,t,q,no,3,0\nd,t,q,no,,0"
    first, second = read(tmp_path, text).slides.rows
    assert (first.patient, first.label, first.columns) == ("p", None, {"grade": "2"})
    assert (second.patient, second.label, second.columns) == ("q", "no", {"x": "0"})


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("patch,label\na,x", "no slide column"),
        ("slide,label\na,x", "no patch column"),
        ("patch,slide\n", "no rows"),
        ("patch,slide\na,s\nb,", "line 3 names no slide"),
        ("patch,slide\n,s", "line 2: it names no patch"),
        ("patch,slide\n../a.png,s", "not a path under SOURCE"),
        ("patch,slide\n/elsewhere/a.png,s", "not a path under SOURCE"),
        ("patch,slide\na,s\nb,s\na,t", "lines 2 and 4 .* both name a"),
        ("patch,slide\na,s", "none of the table's patches, such as a,"),
        ("patch,slide,centre\na,s,x\nb,s,y", "line 3 gives the slide 's' the centre 'y'"),
        ("patch,slide,split\na,s,train\nb,s,test", "a patient must be in only one split"),
        ("patch,slide,patient,split\na,s,p,train\nb,t,p,val", "patient 'p' in train and in val"),
        ("patch,slide,split\na,s,train\nb,s,id_val", "other values besides train"),
    ],
)
def test_a_wrong_table_is_refused_with_the_cause(tmp_path, text, cause):
    with pytest.raises(SetupError, match=cause):
        listed(tmp_path, text)


def test_a_split_column_of_other_values_is_only_kept(tmp_path, caplog):
    table = read(tmp_path, "patch,slide,split\na,s,0\nb,s,1")
    assert table.patches["table:split"].to_pylist() == ["0", "1"]
    assert table.slides.rows[0].split is None
    assert "does not set the splits" in caplog.messages[0]


def test_paths_are_found_however_they_are_written_and_in_any_order(tmp_path):
    files = "d/a.png", "d/b.png", "d/e\u0301.png"
    (plain,) = listed(tmp_path, "patch,slide\nd/a.png,s\nd/b.png,s\nd/\xe9.png,s", *files)
    (odd,) = listed(tmp_path, f"Slide ID;File name\ns;./d/\xe9.png\ns;d\\b.png\ns;{tmp_path}/d/a.png")
    assert odd == plain
    assert (plain.fault, tuple(plain.facts()["patch"].to_pylist())) == (None, files)


def test_a_missing_file_fails_its_slide_alone(tmp_path):
    whole, short = listed(tmp_path, "patch,slide\na,s\nb,t\nc,t", "a", "b")
    assert whole.fault is None
    assert short.fault.startswith(f"1 of its 2 patches cannot be found under {tmp_path} ('c')")


@given(st.integers(1, 30), st.integers(1, 5), st.integers(1, 5), st.integers(1, 9))
def test_a_mosaic_read_in_bands_shows_each_patch_and_reads_it_once(count, width, height, step):
    patches = np.random.default_rng(0).integers(0, 255, (count, height, width, 3), np.uint8)
    mosaic, asked = Mosaic.of(count, width, height), []

    def read(parts):
        assert all(box == mosaic.box(number) for number, box in parts)
        asked.extend(numbers := [number for number, _ in parts])
        return patches[numbers]

    slide = MosaicSlide(mosaic, read, None)
    bands = [Box(0, top, slide.width, step) for top in range(0, slide.height, step)]
    image = np.vstack(list(slide.read_boxes(0, bands)))
    assert sorted(asked) == list(range(count))
    assert np.count_nonzero(image < 255) == patches.size
    for number, patch in enumerate(patches):
        x, y, _, _ = mosaic.box(number)
        assert (image[y : y + height, x : x + width] == patch).all()
