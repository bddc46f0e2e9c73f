import html
import json
import re
import zipfile
from importlib.metadata import version
from itertools import product
from pathlib import Path
from typing import get_args

import pandas as pd
import pytest
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.report.method import IndexedTiles, IndexFacts, state_method
from stainops.settings import Match, Method, Recipe
from stainops.stains.profile import built_in_reference
from stainops.store.dataset import Manifest
from tests.support.archives import put_slide
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS
from tests.support.slide_rows import slide_row

AUTHORS = {
    "sg-l1": "Pérez-Bueno",
    "sg-log": "Pérez-Bueno",
    "sar": "Hidalgo-Gavira",
    "tv": "Pérez-Bueno",
    "scan": "Salvi",
    "macenko": "Macenko",
    "vahadane": "Vahadane",
    "nmf": "Rabinovich",
    "ica": "Alsubaie",
    "acd": "Zheng",
    "ruifrok": "Ruifrok",
}


def manifest(**settings):
    return Manifest(
        settings=Recipe(**settings), reference=built_in_reference("sg-l1"), reference_origin="secret"
    )


@pytest.mark.parametrize("method", get_args(Method))
def test_every_recipe_cites_what_it_used_and_nothing_else(method):
    is_bayesian = method in ("sg-l1", "sg-log", "sar", "tv")
    priors = {"scan": ["Salvi"], "ruifrok": ["Ruifrok"], "/secret.json": []} if is_bayesian else {"scan": []}
    for match, reference, prior in product(get_args(Match), ["deep", "cohort", "/secret.svs"], priors):
        stated = state_method(
            manifest(method=method, match=match, reference=reference, prior=prior), [slide_row("secret")]
        )
        authors = [re.match(r"[\w-]+", text)[0] for text in stated.references]
        assert authors == [AUTHORS[method], *priors[prior], *["Reinhard"] * (match == "reinhard")]
        assert re.findall(r"\[(\d)\]", stated.paragraph) == [str(n + 1) for n in range(len(authors))]
        assert ("built-in" in stated.paragraph) == (reference == "deep")
        assert "secret" not in str(stated)


def test_slides_that_are_left_out_are_counted_by_cause():
    rows = [
        slide_row("a", patient="p"),
        slide_row("b", "other", patient="p"),
        slide_row("c", held="duplicate of a", duplicate_of="a"),
        slide_row("d", status="rejected"),
    ]
    paragraph = state_method(manifest(), rows, ["0.1.0", "0.3.0"]).paragraph
    assert paragraph.startswith(
        "4 slides were processed with stainops 0.1.0 to 0.3.0. 2 slides were left out (1 duplicated, "
        "1 rejected by quality control). The dataset has 2 H&E slides of 1 patient from 2 centres."
    )
    assert "normalised" not in state_method(manifest(), rows[3:]).paragraph


@pytest.mark.parametrize(("patients", "is_claimed"), [("pq", True), ("pp", False), (["p", None], False)])
def test_a_split_by_patient_is_claimed_only_if_the_index_shows_one(patients, is_claimed):
    tiles = [
        IndexedTiles(*cells, 224, 0.5, 3) for cells in zip("ab", patients, ["train", "test"], strict=True)
    ]
    stated = state_method(manifest(), [slide_row("a")], indexes=[IndexFacts(tiles, None, False)])
    assert ("by patient" in stated.paragraph) == is_claimed


@pytest.mark.slow
def test_the_report_keeps_up_with_tiles_and_embed_and_the_paragraph_names_nobody(tmp_path, monkeypatch):
    def paragraph():
        text = stainops.describe_method("secret-out").paragraph
        assert text in html.unescape(Path("secret-out/report.html").read_text())
        assert CliRunner().invoke(app, ["method", "secret-out"]).stdout.startswith(text)
        assert "secret" not in text
        return text

    monkeypatch.chdir(tmp_path)
    for number in range(2):
        put_slide(tmp_path / f"in/secret-{number}/secret.tiff", seed=number)
    run_here("in", "secret-out", method="macenko", outputs="none")
    assert "tiles" not in paragraph()

    stainops.write_tiles(
        "secret-out", size=96, patient_from=r"(?P<patient>secret-\d)", hold_out="secret-1", engine="inline"
    )
    tiles = pd.read_parquet("secret-out/tiles.parquet")
    assert f"{len(tiles)} tiles of 96 × 96 pixels at {tiles.mpp[0]:.3g} µm per pixel" in paragraph()
    assert "1 centre was held out" in paragraph()

    pytest.importorskip("torch")
    Path("secret_model.py").write_text(ENCODERS)
    stainops.embed("secret-out", "secret_model.py:means", pixels="raw", engine="inline")
    assert "from unnormalised tiles of 96 pixels with a local encoder" in paragraph()


@pytest.mark.parametrize(("number", "match"), [(1, "99th percentile"), (2, "nuclei and of stroma, while")])
def test_a_released_format_states_what_its_own_release_did(number, match, tmp_path):
    with zipfile.ZipFile(Path(__file__).parents[1] / f"released/format-{number}.zip") as archive:
        archive.extractall(tmp_path)
    paragraph = stainops.describe_method(tmp_path / "out").paragraph
    record = json.loads((tmp_path / "out/slides/a/small.tiff.zarr/zarr.json").read_text())
    assert f"with {record['attributes']['stainops']['software']}." in paragraph
    assert match in paragraph
    assert 'reference "pale"' in paragraph


def test_the_citation_file_is_of_this_release():
    text = (Path(__file__).parents[2] / "CITATION.cff").read_text()
    assert f"\nversion: {version('stainops')}\n" in text
