"""A state machine drives `run`, `review`, `tiles`, `embed` and `forget`, and compares DEST with a model.

In the model, facts belong to a piece of tissue or to a patient, whatever becomes of the files. Every value is
a word of its own, so a search of DEST shows whether one that was withdrawn has stayed.

With `pytest -m slow`, STAINOPS_TEST_HISTORIES=N runs N random histories in place of a few seeded ones.
"""

import os
import re
import shutil
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import count
from pathlib import Path

import h5py
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from stainops import BagDataset, TileDataset
from stainops.errors import SetupError
from stainops.storage import Location
from stainops.store.memory.forgotten import Forgotten
from tests.support.archives import table
from tests.support.bags import assert_same_features, bag_table, embed, means_by_slide, served, stored_bags
from tests.support.encoders import ENCODERS
from tests.support.scene import Scene, killed_after

HISTORIES = int(os.environ.get("STAINOPS_TEST_HISTORIES", 0))
TISSUES = 14
CENTRE_RULE = r"/(?P<centre>[a-z]+)_"
CANNOT_INDEX = "cannot hold out|folds need|only slides that are held|no finished slide"
CANNOT_SERVE = "another tiling|out of date"

picks = st.integers(0, 59)
kills = st.none() | st.integers(0, 24)


@dataclass
class Tissue:
    patient: str | None = None
    label: str | None = None
    is_excluded: bool = False
    is_forgotten: bool = False
    split: str | None = None


class History(RuleBasedStateMachine):
    scans = None
    """The file of each (tissue, is a rescan). No two have the same size."""
    encoder = None

    def __init__(self):
        super().__init__()
        self.scene = Scene(Path(tempfile.mkdtemp()))
        self.numbers, self.tissues, self.files, self.old_names = count(), [], {}, []
        self.patients = [self.word("patient") for _ in range(4)]
        self.times, self.keeps_times, self.has_rule = {}, True, False
        self.withdrawn, self.corrected, self.options = set(), set(), {}
        self.bags = {}
        """The number of the tissue and the features of every bag ever made, by its folder and digest."""

    def teardown(self):
        shutil.rmtree(self.scene.folder)

    def word(self, kind):
        return f"{kind}-{next(self.numbers)}-word"

    def new_name(self):
        number = next(self.numbers)
        return f"scans/{('leeds', 'york', 'hull')[number % 3]}_{number}.tiff"

    def put(self, name, scan):
        (self.scene.source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(self.scans[scan], self.scene.source / name)
        self.files[name] = scan

    def rows(self):
        """The table's rows, by the number of the tissue that each was made from."""
        by_size = {path.stat().st_size: number for (number, _), path in self.scans.items()}
        rows = defaultdict(list)
        for row in table(self.scene.dest).values():
            rows[by_size[row["source_size"]]].append(row)
        return rows

    def do(self, command, kill):
        """Run a command, after a try that is killed."""
        if kill is not None:
            with killed_after(kill):
                command()
        return command()

    def run(self, kill=None, **options):
        assert self.do(lambda: self.scene.run(**options), kill).succeeded

    def slide_table(self, column, cells):
        lines = (f"{name},{cell or ''},{self.word('secret')}" for name, cell in cells.items())
        return self.scene.csv(f"slide,{column},name", *lines, name=f"{column}.csv")

    def arrive(self, name, pick, is_named, kill, **options):
        tissue = Tissue(choose(self.patients, pick), self.word("label")) if is_named else Tissue()
        self.put(name, (len(self.tissues), False))
        self.tissues.append(tissue)
        tables = [
            self.slide_table(fact, {name: getattr(tissue, fact)}) for fact in ("patient", "label") if is_named
        ]
        self.run(kill, table=tables, **options)

    @initialize()
    def start(self):
        self.arrive(
            self.new_name(), 0, True, None, outputs="normalized", method="ruifrok", keep_columns="time"
        )
        self.arrive(self.new_name(), 1, True, None)
        self.index(size=128, focus_samples=0)
        self.embed(None)

    @precondition(lambda self: len(self.tissues) < TISSUES)
    @rule(where=st.sampled_from(["new", "over", "old"]), pick=picks, is_named=st.booleans(), kill=kills)
    def other_tissue_arrives(self, where, pick, is_named, kill):
        names = {"new": [], "over": sorted(self.files), "old": self.old_names}[where]
        self.arrive(choose(names, pick) if names else self.new_name(), pick, is_named, kill)

    @rule(pick=picks, kill=kills)
    def rescan(self, pick, kill):
        number, is_rescan = self.files[name := choose(self.files, pick)]
        self.put(name, (number, not is_rescan))
        self.run(kill)

    @rule(pick=picks, kill=kills)
    def copy(self, pick, kill):
        scan = self.files[choose(self.files, pick)]
        if not self.tissues[scan[0]].is_excluded:
            self.put(self.new_name(), scan)
            self.run(kill)

    @rule(first=picks, second=picks, kill=kills)
    def swap_or_rename(self, first, second, kill):
        one, other = choose(self.files, first), choose(self.files, second)
        if one == other:
            self.scene.rename((one, other := self.new_name()))
            self.files[other] = self.files.pop(one)
            self.old_names.append(one)
        else:
            self.scene.swap(one, other)
            self.files[one], self.files[other] = self.files[other], self.files[one]
        self.run(kill)

    @precondition(lambda self: len(self.files) > 1)
    @rule(pick=picks, kill=kills)
    def remove(self, pick, kill):
        del self.files[name := choose(self.files, pick)]
        (self.scene.source / name).unlink()
        self.old_names.append(name)
        self.run(kill)

    @precondition(lambda self: self.rows())
    @rule(pick=picks, fact=st.sampled_from(["patient", "label"]), value=st.none() | picks, kill=kills)
    def correct_or_clear_a_slides_cell(self, pick, fact, value, kill):
        tissue = self.tissues[number := choose(rows := self.rows(), pick)]
        old = getattr(tissue, fact)
        new = (
            None
            if value is None
            else choose(self.patients, value)
            if fact == "patient"
            else self.word("label")
        )
        setattr(tissue, fact, new)
        if fact == "label" and old:
            (self.corrected if new else self.withdrawn).add(old)
        # A slide that a table names has only its own cells, so both facts are given for every scan.
        names = [row["slide_id"] for row in rows[number]]
        facts = ("patient", "label") if len(names) > 1 else (fact,)
        self.run(kill, table=[self.slide_table(f, dict.fromkeys(names, getattr(tissue, f))) for f in facts])

    @rule(pick=picks, is_cleared=st.booleans(), kill=kills)
    def correct_or_clear_a_patients_cell(self, pick, is_cleared, kill):
        patient, time = choose(self.patients, pick), None if is_cleared else self.word("time")
        self.withdrawn.add(self.times.pop(patient, None))
        if self.keeps_times:
            self.times[patient] = time
        else:
            self.withdrawn.add(time)
        self.run(
            kill, table=self.scene.csv("patient,time,born", f"{patient},{time or ''},{self.word('secret')}")
        )

    @rule(option=st.sampled_from(["keep_columns", "centre_from", "redo"]), kill=kills)
    def give_an_option_of_run(self, option, kill):
        if option == "keep_columns":
            self.keeps_times, value = not self.keeps_times, "none" if self.keeps_times else "time"
            self.withdrawn.update(self.times.values())
            self.times = {}
        elif option == "centre_from":
            self.has_rule, value = not self.has_rule, "auto" if self.has_rule else CENTRE_RULE
        else:
            value = [
                name for name, (number, _) in self.files.items() if not self.tissues[number].is_forgotten
            ][:1]
        self.run(kill, **{option: value})

    @precondition(lambda self: self.rows())
    @rule(pick=picks, kill=kills)
    def review(self, pick, kill):
        tissue = self.tissues[number := choose(rows := self.rows(), pick)]
        if len(rows[number]) == 1:  # The model has one decision for each tissue, and a scan has its own.
            tissue.is_excluded = not tissue.is_excluded
            decision = {rows[number][0]["slide_id"]: "exclude" if tissue.is_excluded else "undecided"}
            self.do(lambda: self.scene.review(decision), kill)

    @precondition(lambda self: any(t.patient and not t.is_forgotten for t in self.tissues))
    @rule(pick=picks, kill=kills, is_repeated=st.booleans())
    def forget(self, pick, kill, is_repeated):
        patient = choose({t.patient for t in self.tissues if t.patient and not t.is_forgotten}, pick)
        with killed_after(kill if kill is not None else 10**6):
            self.scene.forget([patient])
        if is_repeated or not Forgotten.read(Location.parse(self.scene.dest)).has_patient(patient):
            self.scene.forget([patient])
        else:
            self.run()
        self.patients[self.patients.index(patient)] = self.word("patient")
        self.withdrawn |= {patient, self.times.pop(patient, None)}
        for tissue in (tissue for tissue in self.tissues if tissue.patient == patient):
            tissue.is_forgotten = True
            self.withdrawn.add(tissue.label)
        # The row of a patient whom a forgotten slide once had goes too, unless they still have a slide.
        with_slides = {tissue.patient for tissue in self.tissues if not tissue.is_forgotten}
        for other in self.times.keys() - with_slides:
            self.run(table=self.scene.csv("patient,time", f"{other},{self.times[other] or ''}"))

    @rule(
        options=st.sampled_from(
            [
                {"size": 96},
                {"folds": 2},
                {"hold_out": "york"},
                {"reset": True, "size": 128, "focus_samples": 0},
            ]
        ),
        is_frozen=st.booleans(),
        kill=kills,
    )
    def give_an_option_of_tiles(self, options, is_frozen, kill):
        if is_frozen:
            self.index(name=self.word("index"), **options)
        else:
            self.do(lambda: self.index(**options), kill)

    @rule(kill=kills)
    def embed(self, kill):
        if not self.encoder or self.index() is None:
            return
        name = "-".join(re.findall(r"--(?:size|mpp) (\S+)", self.scene.summary.options))
        result = self.do(lambda: embed(self.scene.dest, self.encoder, name=name), kill)
        assert not result.failures
        means = means_by_slide(TileDataset(self.scene.dest))
        assert_same_features(served(BagDataset(self.scene.dest, name)), means)
        numbers = {row["slide_id"]: number for number, rows in self.rows().items() for row in rows}
        for slide_id, features in means.items():
            bag = bag_identity(self.scene.dest / f"features/{name}", f"{slide_id}.h5")
            self.bags.setdefault(bag, (numbers[slide_id], features))

    def index(self, **options):
        """Write an index, and return it, or None if the slides that are left do not allow it."""
        try:
            index = self.scene.tiles(**options)
        except SetupError as error:
            assert re.search(CANNOT_INDEX, str(error))  # noqa: PT017
            return None
        if "name" not in options:
            self.options = ({} if options.get("reset") else self.options) | options
        return index

    @invariant()
    def dataset_matches_model(self):
        self.check_facts(rows := self.rows())
        self.check_no_withdrawn_value_is_stored()
        self.check_bags()
        self.check_splits(rows)

    def check_facts(self, rows):
        assert rows.keys() == {
            number for number, tissue in enumerate(self.tissues) if not tissue.is_forgotten
        }
        present = {name: scan for name, scan in self.files.items() if scan[0] in rows}
        for name, scan in present.items():
            [row] = [row for row in rows[scan[0]] if row["slide_id"] == name]
            assert row["source_size"] == self.scans[scan].stat().st_size
        for number, of_tissue in rows.items():
            tissue = self.tissues[number]
            for row in of_tissue:
                expected = tissue.patient, tissue.label, self.times.get(tissue.patient)
                assert (row["patient"], row["label"], row.get("time")) == expected, row["slide_id"]
                assert row["centre"] == (
                    re.search(CENTRE_RULE, row["slide_id"])[1] if self.has_rule else "scans"
                )
            usable = [row["source_size"] for row in of_tissue if row["usable"]]
            assert len(usable) == len(set(usable))
            if tissue.is_excluded:
                assert not usable
            elif any(scan[0] == number for scan in present.values()):
                assert usable
        assert self.scene.is_whole()

    def check_no_withdrawn_value_is_stored(self):
        in_use = {tissue.patient for tissue in self.tissues}
        withdrawn = self.withdrawn | (set(self.patients) - in_use)
        for name, text in self.scene.texts().items():
            words = {word.decode() for word in re.findall(rb"(?:patient|label|time|secret)-\d+-word", text)}
            assert not [word for word in words if word.startswith("secret")], name
            assert words.isdisjoint(withdrawn), name
            assert name.startswith("tiles/") or words.isdisjoint(self.corrected), name

    def check_bags(self):
        """No bag is lost unless it is forgotten, and none is listed or served under another patient."""
        stored = {}
        for folder in self.scene.dest.glob("features/*"):
            features, listed, patients = stored_bags(folder), bag_table(folder), {}
            for file in features:
                stored[bag := bag_identity(folder, file)] = features[file]
                patients[file] = self.tissues[self.bags[bag][0]].patient
            assert listed.patient.to_dict() == patients
            try:
                bags = BagDataset(self.scene.dest, folder.name)
            except SetupError as error:
                assert re.search(f"{CANNOT_SERVE}|no tile of the index", str(error))  # noqa: PT017
                continue
            slides = [bags.slide(number) for number in range(len(bags))]
            assert {slide.file for slide in slides} == set(listed.index[listed.reason.isna()])
            for slide, (bag, _) in zip(slides, bags, strict=True):
                assert slide.patient == patients[slide.file]
                assert (bag == features[slide.file]).all()
        kept = {
            bag: made for bag, (number, made) in self.bags.items() if not self.tissues[number].is_forgotten
        }
        assert_same_features(stored, kept)

    def check_splits(self, rows):
        if (index := self.index()) is None:
            return
        assert set(index["size"]) == {self.options["size"]}
        assert index.fold.notna().any() == ("folds" in self.options)
        parts = defaultdict(set)
        for number, of_tissue in rows.items():
            tissue = self.tissues[number]
            for cells in (index.loc[row["slide_id"]] for row in of_tissue if row["usable"]):
                assert pd.notna(cells.usual_split) or not tissue.patient
                if cells.centre == self.options.get("hold_out"):
                    assert cells.split not in ("train", "val")
                    assert pd.isna(cells.fold)
                for owner in filter(None, [f"tissue {number}", tissue.patient]):
                    for column in ("split", "usual_split", "fold"):
                        parts[owner, column] |= set() if pd.isna(cells[column]) else {cells[column]}
                if pd.notna(cells.usual_split):  # A slide moves only toward training, to join its patient.
                    order = ["train", "val", "test"].index
                    assert order(cells.usual_split) <= order(tissue.split or "test")
                    tissue.split = cells.usual_split
        assert all(len(part) <= 1 for part in parts.values()), parts


def bag_identity(folder, file):
    with h5py.File(folder / file) as bag:
        return folder.name, bag.attrs["tiles"]


def choose(items, pick):
    return sorted(items)[pick % len(items)]


@pytest.mark.slow
@pytest.mark.timeout(0 if HISTORIES else 400)
def test_the_dataset_follows_the_model_through_any_history(tmp_path, monkeypatch):
    library = Scene(tmp_path)
    scans = {(n, again): f"{n}-{again}.tiff" for n in range(TISSUES) for again in (False, True)}
    for (number, is_rescan), name in scans.items():
        library.put(name, number, rescan=is_rescan)
    monkeypatch.setattr(History, "scans", {scan: library.source / name for scan, name in scans.items()})
    assert len({path.stat().st_size for path in History.scans.values()}) == len(scans)
    if find_spec("torch"):
        (tmp_path / "history_encoders.py").write_text(ENCODERS)
        monkeypatch.setattr(sys, "path", sys.path.copy())
        monkeypatch.setattr(History, "encoder", f"{tmp_path}/history_encoders.py:means")

    limits = settings(
        max_examples=HISTORIES or 3,
        stateful_step_count=30 if HISTORIES else 15,
        derandomize=not HISTORIES,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(History, settings=limits)
