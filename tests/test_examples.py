"""The two examples and the manual's training loop, on a cohort whose answer is known.

Each must learn labels that are plain to see, must do no better than chance on labels that are not, and must
train and test on the right slides.
"""

import itertools
import re
import runpy
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from sklearn.metrics import roc_auc_score

from stainops import BagDataset, TileDataset, embed, write_tiles
from stainops.synthetic import CENTRES, render, write_slide
from tests.support.cohort import read_index
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[1]
TILING = {"size": 32, "mpp": 1, "focus_samples": 0}
SLIDES = [f"centre-{centre}/slide{number}.tiff" for centre in "abc" for number in range(6)]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Small models train far faster in one thread than in several that compete for busy cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def nuclei_in_stroma(share, seed):
    """Return the (y, x, 2) concentrations of an even tissue, of which nuclei cover `share`."""
    blobs, fibres = gaussian_filter(np.random.default_rng(seed).normal(size=(2, 256, 320)), (0, 3, 3))
    nuclei = gaussian_filter(np.float32(blobs > np.quantile(blobs, 1 - share)), 0.8)
    return np.float32(np.dstack([0.02 + 0.8 * nuclei, (0.35 + 0.6 * fibres) * (1 - 0.9 * nuclei)]))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A dataset of three centres, in which every second slide is a tumour and is crowded with nuclei."""
    folder, lines = tmp_path_factory.mktemp("examples"), ["slide,patient,label"]
    for number, slide_id in enumerate(SLIDES):
        stains = nuclei_in_stroma(share=(0.05, 0.6)[number % 2], seed=number)
        write_slide(folder / "source" / slide_id, render(stains, CENTRES[slide_id[:8]], seed=number))
        lines.append(f"{slide_id},patient{number},{('normal', 'tumour')[number % 2]}")
    (folder / "cohort.csv").write_text("\n".join(lines))
    # This match keeps the contrast between the labels that the small network of the manual needs.
    run_here(folder / "source", folder / "demo", table=folder / "cohort.csv", method="macenko", match="p99")
    write_tiles(folder / "demo", folds=3, splits="4,1,1", **TILING)
    assert set(read_index(folder / "demo").slide_id) == set(SLIDES)
    return folder / "demo"


@pytest.fixture
def dest(cohort, tmp_path, monkeypatch):
    """A copy of the dataset, as demo/ in the working folder. The test's draws do not leak out of it."""
    monkeypatch.chdir(tmp_path)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield shutil.copytree(cohort, tmp_path / "demo")


def relabel(dest, labels):
    """Make the tiles' labels "true", "swapped" between the classes, or "shuffled" among the tiles."""
    index = read_index(dest)
    if labels == "swapped":
        index["label"] = index["label"].map({"normal": "tumour", "tumour": "normal"})
    elif labels == "shuffled":
        index["label"] = np.random.default_rng(0).permutation(index["label"])
    index.to_parquet(dest / "tiles.parquet")


def is_expected(auc, labels):
    return 0.3 < auc < 0.7 if labels == "shuffled" else auc > 0.9


# An untrained network may happen to rank dark tiles above pale ones, but not below them too.
each_labelling = pytest.mark.parametrize("labels", ["true", "swapped", "shuffled"])


@pytest.fixture
def served(monkeypatch):
    """The slide of each tile that a TileDataset serves, in order."""
    slide_ids, get_items = [], TileDataset.__getitems__

    def spy(tiles, indices):
        slide_ids.extend(tiles.tile(index).slide_id for index in indices)
        return get_items(tiles, indices)

    monkeypatch.setattr(TileDataset, "__getitems__", spy)
    return slide_ids


@pytest.fixture
def run_example(monkeypatch, capsys):
    """A function that runs an example as a script, and returns the AUCs that it prints, by name."""

    def run(script, *arguments):
        path = str(ROOT / "examples" / script)
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        runpy.run_path(path, run_name="__main__")
        printed = re.findall(r"(?m)^(.+?):? +AUC (\d\.\d+)", capsys.readouterr().out)
        return {name: float(auc) for name, auc in printed}

    return run


@each_labelling
def test_the_cnn_learns_only_labels_that_the_tiles_show(dest, run_example, labels):
    relabel(dest, labels)
    aucs = run_example("train_cnn.py", "demo", "--steps=15")
    assert list(aucs) == ["raw RGB", "normalised RGB", "concentrations"]
    assert all(is_expected(auc, labels) for auc in aucs.values()), aucs


@pytest.mark.parametrize(("arguments", "centre"), [([], "centre-c"), (["--hold-out=centre-a"], "centre-a")])
def test_the_cnn_is_tested_on_one_centre_and_trained_on_the_others(
    dest, run_example, served, arguments, centre
):
    run_example("train_cnn.py", "demo", "--steps=4", *arguments)
    index = read_index(dest)
    test = list(index.slide_id[index.centre == centre])
    train = set(index.slide_id[(index.centre != centre) & (index.split != "val")])
    # For each of the three inputs, the example draws its training tiles and then reads every test tile once.
    for slide_ids in np.reshape(served, (3, -1)).tolist():
        assert set(slide_ids[: -len(test)]) == train
        assert slide_ids[-len(test) :] == test


def test_the_cnns_auc_is_scikit_learns(cohort):
    tiles = TileDataset(cohort, transform=lambda image: np.float32([0, image[0, 0, 0] / 255]))
    expected = roc_auc_score(tiles.labels, [image[1] for image, _ in tiles])
    auc = runpy.run_path(str(ROOT / "examples/train_cnn.py"))["auc"]
    assert auc(torch.nn.Identity(), tiles, 0) == pytest.approx(expected)


@pytest.fixture
def bags(dest, monkeypatch):
    """The path of each slide's bag, by slide ID, as `stainops embed` writes it."""
    Path("example_encoders.py").write_text(ENCODERS)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    embed(dest, "example_encoders:means", engine="inline")
    del sys.modules["example_encoders"]
    return {slide_id: dest / f"features/means/{slide_id}.h5" for slide_id in SLIDES}


def plant_features(bags, signal, seed):
    """Give each bag features that identify its slide, and add `signal` to a few of each tumour's tiles."""
    rng = np.random.default_rng(seed)
    for number, path in enumerate(bags.values()):
        with h5py.File(path, "r+") as bag:
            features = rng.normal(size=(len(bag["features"]), 64)) + rng.normal(size=64) / 2
            features[::4, :16] += signal * (number % 2)
            del bag["features"]
            bag["features"] = np.float32(features)


def test_the_slide_model_learns_labels_that_the_features_show(bags, run_example):
    plant_features(bags, signal=4, seed=0)
    aucs = run_example("slide_model.py", "demo", "means", "--epochs=5")
    assert aucs == pytest.approx({"normal": 1, "tumour": 1}, abs=0.05)


def test_the_slide_model_does_no_better_than_chance_without_a_signal(bags, run_example):
    """A model that was trained on its test slides would recognise them, and pass for a good one."""
    aucs = []
    for seed in range(6):  # One AUC of 18 slides is too noisy: by chance alone its SD is 0.14.
        plant_features(bags, signal=0, seed=seed)
        aucs.append(run_example("slide_model.py", "demo", "means", "--epochs=5")["tumour"])
    assert 0.3 < np.mean(aucs) < 0.7, aucs


@pytest.mark.parametrize("hold_out", [None, "centre-c"])
def test_the_slide_model_is_tested_on_each_fold_and_trained_on_the_others(
    dest, bags, run_example, monkeypatch, hold_out
):
    write_tiles(dest, hold_out=hold_out)
    allowed = {slide_id for slide_id in SLIDES if slide_id[:8] != hold_out}
    reads, get_item = [], BagDataset.__getitem__

    def spy(dataset, index):
        reads.append((torch.is_grad_enabled(), dataset.slide(index).slide_id))
        return get_item(dataset, index)

    monkeypatch.setattr(BagDataset, "__getitem__", spy)
    run_example("slide_model.py", "demo", "means", "--epochs=1")
    # Gradients are on while the example trains, and off while it tests.
    phases = [{slide_id for _, slide_id in run} for _, run in itertools.groupby(reads, lambda read: read[0])]
    folds = read_index(dest).groupby("fold").slide_id.agg(set).tolist()
    assert len(folds) == 3
    assert phases[1::2] == folds
    assert phases[0::2] == [allowed - fold for fold in folds]


@each_labelling
def test_the_manuals_loop_learns_from_the_training_split_alone(dest, served, labels):
    write_tiles(dest, stride=20, **TILING)  # The loop's three epochs are enough only with many tiles.
    relabel(dest, labels)
    loop = re.search(r"```python notest\n(.*?)```", (ROOT / "docs/training.md").read_text("utf-8"), re.S)[1]
    exec(loop, names := {})
    index = read_index(dest)
    assert sorted(served) == sorted(3 * list(index.slide_id[index.split == "train"]))

    unseen = TileDataset(dest, tiles=index[index.split != "train"])
    images = torch.from_numpy(np.stack([image for image, _ in unseen]))
    with torch.no_grad():
        scores = names["model"](images / 255).softmax(1)[:, 1]
    auc = roc_auc_score(unseen.labels, scores)
    assert is_expected(auc, labels), auc
