import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from sklearn.metrics.pairwise import cosine_similarity
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.errors import SetupError
from stainops.features.audit import compare_features, draw_sample
from stainops.report import probes
from stainops.report.audit import Audit
from stainops.store.dataset import Dataset
from stainops.tiles.index import IndexReader

PATIENT = np.arange(36).repeat(8)
DESIGN = probes.Design(PATIENT, PATIENT % 3, np.arange(len(PATIENT)) % 2)


def features(rng, centre=0.0, label=0.0):
    """Return features with noise by tile and by patient, and centre and label effects of the given sizes."""
    noise = rng.normal(size=(len(PATIENT), 6)) + rng.normal(size=(36, 6))[PATIENT] / 2
    return noise + centre * np.eye(6)[DESIGN.centre] + label * np.eye(6)[4 + DESIGN.label]


def audit_of(raw, normalized, design=DESIGN):
    blanks = dict.fromkeys(["encoder", "revision", "index", "made"], "")
    return Audit(**blanks, seed=0, notices=[], **compare_features(raw, normalized, design))


def test_the_robustness_index_is_as_published_and_its_jackknife_drops_a_patients_pairs():
    x = probes.standardise(features(np.random.default_rng(0), centre=1, label=1))
    pairs = [
        (i, j)
        for i, row in enumerate(cosine_similarity(x))
        for j in [j for j in np.argsort(-row) if PATIENT[j] != PATIENT[i]][:15]
    ]

    def index(without):
        kept = [(i, j) for i, j in pairs if without not in (PATIENT[i], PATIENT[j])]
        same = Counter(
            (DESIGN.label[i] == DESIGN.label[j], DESIGN.centre[i] == DESIGN.centre[j]) for i, j in kept
        )
        return same[True, False] / (same[True, False] + same[False, True])

    np.testing.assert_allclose(
        probes.robustness_index(x, DESIGN).jackknife[:4], [index(p) for p in (None, 0, 1, 2)]
    )


def test_the_auc_is_the_mean_of_the_centres_with_and_without_a_patient():
    score = np.round(np.random.default_rng(0).normal(DESIGN.label), 1)  # with ties

    def auc(kept):
        return np.mean(
            [
                roc_auc_score(DESIGN.label[centre], score[centre])
                for centre in kept & (DESIGN.centre == np.c_[:3])
            ]
        )

    jackknife = probes.mean_auc(np.column_stack([-score, score]), DESIGN).jackknife
    np.testing.assert_allclose(jackknife[[0, 6]], [auc(PATIENT >= 0), auc(PATIENT != 5)])


def test_intervals_cover_the_truth_though_a_patients_tiles_are_alike():
    rng = np.random.default_rng(0)
    draws = (rng.random(36)[PATIENT] < 0.5 for _ in range(2000))
    tiles = DESIGN.jackknife_sum(PATIENT >= 0)
    scores = [probes.Estimate(DESIGN.jackknife_sum(right) / tiles, 3).score() for right in draws]
    assert 0.92 < np.mean([score.low <= 0.5 <= score.high for score in scores]) < 0.99


def test_a_patient_that_is_easy_to_recognise_gives_away_no_centre():
    fingerprints = np.random.default_rng(0).normal(size=(36, 100))[PATIENT]
    assert not audit_of(fingerprints, fingerprints).shows_centre


@pytest.mark.parametrize(
    ("raw", "normalized", "verdict"),
    [
        ({"centre": 4, "label": 1}, {"centre": 1, "label": 1}, "helped"),
        ({"centre": 1, "label": 1}, {"centre": 4, "label": 1}, "hurt"),
        ({"label": 2}, {}, "hurt"),
        ({"centre": 4, "label": 2}, {}, "mixed"),
        ({"centre": 2, "label": 1}, {"centre": 2, "label": 1}, "no difference"),
    ],
)
def test_the_verdict(raw, normalized, verdict):
    both = (features(np.random.default_rng(0), **amounts) for amounts in (raw, normalized))
    assert audit_of(*both).verdict == verdict


def test_nothing_is_found_when_the_centres_are_shuffled():
    raw, normalized = (features(np.random.default_rng(0), centre, label=1) for centre in (4, 1))
    rng, effects = np.random.default_rng(1), []
    for _ in range(10):
        shuffled = probes.Design(PATIENT, rng.permutation(np.arange(36) % 3)[PATIENT], DESIGN.label)
        audit = audit_of(raw, normalized, shuffled)
        effects += [audit.centre_guessed.effect, audit.robustness.effect]
    assert set(effects) == {"no difference"}


def test_where_each_centre_has_a_label_of_its_own_only_the_centre_is_judged():
    x = features(np.random.default_rng(0), centre=4)
    audit = audit_of(x, x, probes.Design(PATIENT, DESIGN.centre, DESIGN.centre))
    assert (audit.shows_centre, audit.robustness, audit.label_auc) == (True, None, None)


@settings(max_examples=10)
@given(st.integers(0, 99), st.integers(16, 60))
def test_the_sample_is_balanced_and_spread_over_patients(cohort, seed, most):
    index = pd.read_parquet(cohort / "dest/tiles.parquet").sample(frac=0.9, random_state=seed).sort_index()
    index["label"] = np.random.default_rng(seed).choice(["a", "b"], len(index), p=[0.6, 0.4])
    tiles = draw_sample(Dataset.open(cohort / "dest"), IndexReader(index), most, seed)
    rows = index.iloc[tiles["row"]]
    assert tiles["row"].is_unique
    assert (
        tiles[["slide_id", "x", "y"]].to_numpy().tolist() == rows[["slide_id", "x", "y"]].to_numpy().tolist()
    )
    there = index.groupby(["centre", "label"]).agg(tiles=("x", "size"), patients=("patient", "nunique"))
    for (centre, label), cell in rows.groupby(["centre", "label"]):
        assert len(cell) == min(most // 6, there.loc[centre, "tiles"].min())
        assert cell["patient"].nunique() == min(len(cell), there.loc[(centre, label), "patients"])


def test_the_command_says_what_it_found_and_the_report_shows_it(dest, encoders):
    ended = CliRunner().invoke(app, ["audit", str(dest), "--encoder=encoders:means", "--engine=inline"])
    assert "Normalising helped." in ended.stdout
    text = (dest / "audit.json").read_text()
    audit = json.loads(text)
    assert (audit["verdict"], audit["tiles"], audit["patients"]) == ("helped", 36, 9)
    assert audit["centre_guessed"]["raw"]["low"] > 1 / 3
    assert "slide0" not in text
    assert "patient0" not in text
    (dest / "report.html").unlink()
    CliRunner().invoke(app, ["report", str(dest)])
    assert audit["findings"][0] in (dest / "report.html").read_text()


def test_without_labels_only_the_centre_is_guessed(dest, encoders):
    pd.read_parquet(dest / "tiles.parquet").assign(label=None).to_parquet(dest / "tiles.parquet")
    audit = stainops.audit(dest, "encoders:means", engine="inline")
    assert (audit.classes, audit.robustness, audit.label_auc) == (0, None, None)
    assert "only the guess of the centre" in audit.notices[0]


def test_one_centre_cannot_be_audited(cohort):
    index = pd.read_parquet(cohort / "dest/tiles.parquet").query("slide_id < 'centre-b/slide4'")
    with pytest.raises(SetupError, match="two centres with 2 patients each, and the index has 1"):
        draw_sample(Dataset.open(cohort / "dest"), IndexReader(index), 100, 0)
