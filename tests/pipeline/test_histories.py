"""Seeded histories of an archive, against a model: a file has a content, and a content has its facts."""

import random
import shutil
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import count

import pandas as pd
import pytest

import stainops
from stainops.synthetic import CENTRES, render, tissue, write_slide
from tests.support.archives import table
from tests.support.datasets import run_here

CONTENTS = 12
STEPS = 12


@dataclass(frozen=True)
class Slide:
    content: int
    patient: str
    label: str


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Distinct slide files, and the pixels that each gives in a dataset where nothing ever happened."""
    folder = tmp_path_factory.mktemp("library")
    files = [folder / f"in/{seed}.tiff" for seed in range(CONTENTS)]
    for seed, file in enumerate(files):
        write_slide(file, render(tissue(192, 128, seed=seed, glass=False), CENTRES["centre-a"], seed=seed))
    run_here(folder / "in", folder / "out", outputs="normalized")
    return files, [stainops.open_slide(folder / "out", file.name).normalized[0][:] for file in files]


class History:
    def __init__(self, folder, files, seed):
        self.source, self.files, self.random = folder / "in", files, random.Random(seed)
        self.unused, self.numbers = count(), count()
        self.present, self.departed = {}, {}

    def add(self, name=None):
        content = next(self.unused) % CONTENTS
        slide = Slide(content, f"p{self.random.randrange(7)}", self.random.choice(["normal", "tumour"]))
        self.put(name or self.new_name(), slide)

    def replace(self):
        self.add(self.any_name())

    def copy(self):
        self.put(self.new_name(), replace(self.present[self.any_name()], patient=f"q{next(self.numbers)}"))

    def rename(self):
        self.put(self.new_name(), self.take(self.any_name()))

    def swap(self):
        first, second = self.random.sample(sorted(self.present), 2)
        one, other = self.take(first), self.take(second)
        self.put(first, other)
        self.put(second, one)

    def remove(self):
        name = self.any_name()
        if (
            len(self.present) > 2
            and [s.content for s in self.present.values()].count(self.present[name].content) == 1
        ):
            self.departed[name] = self.take(name)

    def relabel(self):
        name = self.any_name()
        self.present[name] = replace(self.present[name], label=f"label-{self.random.randrange(3)}")

    def touch(self):
        (self.source / self.any_name()).touch()

    def put(self, name, slide):
        (self.source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.files[slide.content], self.source / name)
        self.present[name] = slide

    def take(self, name):
        (self.source / name).unlink()
        return self.present.pop(name)

    def any_name(self):
        return self.random.choice(sorted(self.present))

    def new_name(self):
        return f"{self.random.choice(['leeds', 'york'])}/{next(self.numbers):03}.tiff"


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_every_slide_keeps_its_own_pixels_facts_and_split(library, tmp_path, seed):
    files, truth = library
    history, dest, first_split = History(tmp_path, files, seed), tmp_path / "out", {}
    for _ in range(3):
        history.add()
    moves = ["add", "replace", "copy", "rename", "swap", "remove", "relabel", "touch"]
    for move in ["touch", *history.random.sample(2 * moves, STEPS)]:
        getattr(history, move)()
        lines = (f"{name},{slide.patient},{slide.label}\n" for name, slide in history.present.items())
        (tmp_path / "cohort.csv").write_text("slide,patient,label\n" + "".join(lines))
        summary = run_here(history.source, dest, table=str(tmp_path / "cohort.csv"), outputs="normalized")
        assert summary.succeeded
        assert not (summary.ended and first_split and move not in ("add", "replace", "copy")), move

        model, rows = history.departed | history.present, table(dest)
        assert rows.keys() == model.keys(), move
        for name, slide in model.items():
            assert (rows[name]["patient"], rows[name]["label"]) == (slide.patient, slide.label), move
            assert (stainops.open_slide(dest, name).normalized[0][:] == truth[slide.content]).all(), move
        usable = [model[name].content for name, row in rows.items() if row["usable"]]
        assert sorted(usable) == sorted({slide.content for slide in model.values()}), move

        stainops.write_tiles(dest, size=64, focus_samples=0)
        splits = defaultdict(set)
        for name, split in pd.read_parquet(dest / "tiles.parquet").groupby("slide_id").split.first().items():
            splits[model[name].content].add(split)
            splits[model[name].patient].add(split)
            # A slide moves only when it turns out to share a patient, and then only toward training.
            order = ["train", "val", "test"].index
            assert order(split) <= order(first_split.setdefault(model[name].content, split)), move
        assert all(len(one) == 1 for one in splits.values()), move
