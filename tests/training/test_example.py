import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from stainops import TileDataset

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
EXAMPLE = str(ROOT / "examples/train_cnn.py")


def test_the_example_prints_three_aucs(built, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, str(built()), "--steps", "2"])
    runpy.run_path(EXAMPLE, run_name="__main__")
    printed = re.findall(r"(?m)^(.+?) +AUC [01]\.\d+ on \d+ tiles of centre-c", capsys.readouterr().out)
    assert printed == ["raw RGB", "normalised RGB", "concentrations"]


def test_its_auc_is_the_share_of_pairs_in_the_right_order(built):
    tiles = TileDataset(built(), transform=lambda image: np.float32([0, image.mean() / 255]))
    scores = np.array([image[1] for image, _ in tiles])
    margins = np.subtract.outer(scores[tiles.labels == 1], scores[tiles.labels == 0])
    expected = (np.sign(margins).mean() + 1) / 2
    assert runpy.run_path(EXAMPLE)["auc"](torch.nn.Identity(), tiles, 0) == pytest.approx(expected)


def test_the_manuals_training_loop_runs(built, tmp_path, monkeypatch):
    (tmp_path / "demo").symlink_to(built())
    monkeypatch.chdir(tmp_path)
    loop = re.search(r"```python notest\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.S)[1]
    exec(loop, names := {})
    assert names["images"].shape[1:] == (3, 64, 64)
    assert all(parameter.isfinite().all() for parameter in names["model"].parameters())
