import shutil
import sys

import pytest

from stainops import write_tiles
from tests.support.archives import put_slide
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS


@pytest.fixture(scope="package")
def cohort(tmp_path_factory):
    """Three centres of three patients, at half their resolution, with six tiles of each."""
    folder, lines = tmp_path_factory.mktemp("cohort"), ["slide,patient,label"]
    for number in range(9):
        centre = f"centre-{'abc'[number // 3]}"
        put_slide(folder / f"source/{centre}/slide{number}.tiff", centre, seed=number)
        lines.append(f"slide{number}.tiff,patient{number},{('normal', 'tumour')[number % 2]}")
    (folder / "cohort.csv").write_text("\n".join(lines))
    run_here(folder / "source", folder / "dest", table=folder / "cohort.csv", method="macenko", mpp=1)
    write_tiles(folder / "dest", size=64, folds=3)
    return folder


@pytest.fixture
def dest(cohort, tmp_path):
    return shutil.copytree(cohort / "dest", tmp_path / "dest")


@pytest.fixture
def encoders(tmp_path, monkeypatch):
    """encoders.py, in the working folder."""
    pytest.importorskip("torch")
    (tmp_path / "encoders.py").write_text(ENCODERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield tmp_path / "encoders.py"
    sys.modules.pop("encoders", None)
