import json
import shlex
from collections import Counter
from functools import cache, partial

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
from stainops.features import batches, comparisons
from stainops.features.audit import draw_sample
from stainops.features.comparisons import compare, estimate_measures, explain_missing, recommend
from stainops.report import probes, shortcut
from stainops.report.audit import read_audits
from stainops.store.dataset import Dataset
from stainops.store.images.reading import SlidePixels
from stainops.tiles.index import IndexReader
from tests.support.datasets import run_here

PATIENT = np.arange(36).repeat(8)
DESIGN = probes.Design(PATIENT, PATIENT % 3, np.arange(len(PATIENT)) % 2)


def features(rng, centre=0.0, label=0.0):
    """Return features with noise by tile and by patient, and centre and label effects of the given sizes."""
    noise = rng.normal(size=(len(PATIENT), 6)) + rng.normal(size=(36, 6))[PATIENT] / 2
    return noise + centre * np.eye(6)[DESIGN.centre] + label * np.eye(6)[4 + DESIGN.label]


@pytest.fixture(autouse=True)
def one_draw(monkeypatch):
    """One deal of the shortcut test's sides is enough for effects as large as those here."""
    monkeypatch.setattr(comparisons, "shortcut_test", partial(shortcut.shortcut_test, draws=1))


def audit_of(raw, normalized, design=DESIGN):
    return compare("normalized", estimate_measures(raw, design), estimate_measures(normalized, design))


@cache
def estimates_of(centre, label):
    return estimate_measures(features(np.random.default_rng(0), centre, label), DESIGN)


def run_audit(dest, *options):
    ended = CliRunner().invoke(
        app, ["audit", str(dest), "--encoder=encoders:means", "--engine=inline", *options]
    )
    assert ended.exit_code == 0, ended.output
    return ended.stdout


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


@given(st.integers(0, 999))
@settings(max_examples=10)
def test_the_jackknife_of_an_auc_is_scikit_learns_without_each_patient(seed):
    rng = np.random.default_rng(seed)
    patient, is_positive = np.arange(40) % 5, np.arange(40) % 4 == 0
    score, among = rng.integers(0, 6, 40) / 2, (rng.random(40) < 0.7) | (np.arange(40) < 10)
    expected = [roc_auc_score(is_positive[kept], score[kept]) for kept in among & (patient != np.c_[-1:5])]
    design = probes.Design(patient, patient, is_positive)
    np.testing.assert_allclose(probes.jackknife_auc(score, is_positive, among, design), expected)


@pytest.mark.parametrize(("centres", "classes"), [(2, 2), (4, 2), (2, 4), (3, 3)])
def test_the_shortcut_test_ties_labels_to_centres_in_training_alone(centres, classes):
    tile = np.arange(7200)
    design, shares, sizes = probes.Design(tile // 120, tile // 120 % centres, tile % classes), [], []

    def learn(training, tested):
        assert not set(design.patient[training]) & set(design.patient[tested])
        counts = pd.crosstab(design.centre[training], design.label[training]).to_numpy()
        shares.append(counts.max(axis=1) / counts.min(axis=1))
        sizes.append(training.sum())
        return (counts / counts.sum(axis=1, keepdims=True))[
            design.centre[tested]
        ]  # It knows only the centre.

    aucs = shortcut.shortcut_test(learn, design, draws=1)
    assert [auc.value for auc in aucs] == pytest.approx([0.5, 0.5])
    assert np.mean(shares[:10]) == pytest.approx(9, rel=0.2)
    assert np.mean(shares[10:]) == pytest.approx(1, rel=0.2)
    assert np.mean(sizes[:10]) == pytest.approx(np.mean(sizes[10:]), rel=0.05)


def test_hiding_the_centre_regains_what_the_shortcut_cost():
    found = compare("normalized", estimates_of(4, 1), estimates_of(0, 1))
    assert (found.shortcut_auc.effect, found.fair_auc.effect) == ("helped", "no difference")
    assert 0.5 < found.regained.low < found.regained.value < 1.1
    assert f"regains {found.regained.value:.0%}" in found.findings[-1]
    assert compare("normalized", estimates_of(4, 1), estimates_of(4, 1)).regained.value == 0


@pytest.mark.parametrize(
    ("raw", "normalized", "verdict"),
    [
        ((4, 1), (0, 1), "helped"),
        ((0, 1), (4, 1), "hurt"),
        ((0, 1), (0, 0), "hurt"),
        ((0, 0), (0, 1), "helped"),
        ((4, 1), (0, 0), "mixed"),
        ((4, 1), (4, 1), "no difference"),
    ],
)
def test_the_verdict(raw, normalized, verdict):
    """Each pair is how much the features show of the centre, and of the label."""
    assert compare("normalized", estimates_of(*raw), estimates_of(*normalized)).verdict == verdict


@pytest.mark.parametrize(
    ("raw", "own", "p99", "choice", "words"),
    [
        ((4, 1), (0, 1), (4, 1), "normalized", "after confounded training"),
        ((4, 1), (4, 1), (0, 1), "p99", "Use --match p99"),
        ((4, 1), (0.05, 1), (0, 1), "normalized", "cannot tell it from --match p99"),
        ((4, 1), (0, 0), (0, 1), "p99", "With this dataset's match, the label is predicted clearly worse"),
        ((4, 1), (0, 0), (4, 1), "raw", "Use raw tiles"),
        ((4, 1), (4, 1), (4, 1), None, "more patients"),
        ((4, 0), (0, 0), (4, 0), "normalized", "no clear gain in accuracy"),
    ],
)
def test_the_recommendation(raw, own, p99, choice, words):
    estimates = {"normalized": estimates_of(*own), "p99": estimates_of(*p99)}
    found = {name: compare(name, estimates_of(*raw), each) for name, each in estimates.items()}
    advised = recommend(found, estimates, "tones")
    assert advised.choice == choice
    assert words in " ".join([advised.advice, *advised.reasons])


@pytest.mark.parametrize(("own", "choice"), [("p99", "normalized"), ("tones", "p99")])
def test_a_new_run_is_never_advised_for_the_match_that_the_dataset_has(own, choice):
    estimates = {"p99": estimates_of(0, 1)}
    advised = recommend({"p99": compare("p99", estimates_of(4, 1), estimates["p99"])}, estimates, own)
    assert advised.choice == choice
    assert ("stainops run" in advised.command()) == (own != "p99")
    assert ("own match was not compared" in " ".join(advised.reasons)) == (own != "p99")


def test_raw_tiles_are_not_advised_because_another_match_hurts():
    estimates = {"p99": estimates_of(0, 0)}
    advised = recommend({"p99": compare("p99", estimates_of(4, 1), estimates["p99"])}, estimates, "tones")
    assert advised.choice is None
    assert "With --match p99, the label is predicted clearly worse" in advised.reasons[1]


def test_nothing_is_found_when_the_centres_are_shuffled():
    raw, normalized = (features(np.random.default_rng(0), centre, label=1) for centre in (4, 1))
    rng = np.random.default_rng(1)
    for _ in range(4):
        shuffled = probes.Design(PATIENT, rng.permutation(np.arange(36) % 3)[PATIENT], DESIGN.label)
        audit = audit_of(raw, normalized, shuffled)
        assert (audit.verdict, audit.regained) == ("no difference", None)


def test_where_each_centre_has_a_label_of_its_own_only_the_centre_is_judged():
    x = features(np.random.default_rng(0), centre=4)
    design = probes.Design(PATIENT, DESIGN.centre, DESIGN.centre)
    audit = audit_of(x, x, design)
    assert (audit.shows_centre, list(audit.measures())) == (True, ["centre_guessed"])
    assert ["each centre has a single class" in why for why in explain_missing(audit, design)] == [True] * 3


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
    printed = run_audit(dest)
    assert "Normalising helped." in printed
    assert printed.splitlines()[-1].split() == ["stainops", "embed", str(dest), "--encoder", "encoders:means"]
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
    assert ["no such labels" in why for why in audit.not_measured] == [True] * 3
    assert "Accuracy could not be measured" in audit.recommendation.reasons[1]


def test_a_target_that_is_a_time_is_said_not_to_be_measured(dest, encoders):
    pd.read_parquet(dest / "tiles.parquet").assign(value=12.0, event=True).to_parquet(dest / "tiles.parquet")
    (why,) = stainops.audit(dest, "encoders:means", engine="inline").not_measured
    assert "target is a number or a time" in why


def test_each_tile_is_read_once_and_matched_as_the_advised_command_would(cohort, dest, encoders, monkeypatch):
    reads, read, encoded, encode = [], SlidePixels.read, [], batches._EncoderActor.__call__
    monkeypatch.setattr(SlidePixels, "read", lambda *call: reads.append(call[1:]) or read(*call))
    monkeypatch.setattr(
        batches._EncoderActor, "__call__", lambda *call: encoded.extend(call[1]) or encode(*call)
    )
    audit = stainops.audit(dest, "encoders:means", compare="reinhard, normalized,p99", engine="inline")
    assert list(audit.comparisons) == ["normalized", "p99", "reinhard"]
    assert {image for image, _, _ in reads} == {"raw"}
    assert sum(box.width // 64 for _, _, box in reads) == audit.tiles == len(encoded) / 4

    command = audit.recommendation.replace(choice="p99").command(str(cohort / "source"), str(dest))
    ended = CliRunner().invoke(app, [*shlex.split(command)[1:], "--engine=inline", "--outputs=none"])
    assert ended.exit_code == 0, ended.output
    stainops.write_tiles("NEW")
    for dataset, output in ((dest, "raw"), (dest, "normalized"), ("NEW", "normalized")):
        served = {image.tobytes() for image, _ in stainops.TileDataset(dataset, output=output)}
        assert sum(image.tobytes() in served for image in encoded) == audit.tiles


@pytest.mark.parametrize("names", ["raw", "", "p99,macenko", 3, None])
def test_what_cannot_be_compared_is_refused(names):
    with pytest.raises(SetupError, match="compare: give one or more of normalized, "):
        stainops.audit("out", "encoders:means", compare=names)


def test_a_match_that_the_stored_profiles_do_not_allow_is_explained(dest, encoders):
    dataset = Dataset.open(dest)
    dataset.with_manifest(
        dataset.manifest.replace(reference=dataset.manifest.reference.model_copy(update={"lab": None}))
    )
    audit = stainops.audit(dest, "encoders:means", compare=["p99", "reinhard"], engine="inline")
    assert list(audit.comparisons) == ["p99"]
    assert "--match reinhard was not compared" in audit.not_measured[0]
    with pytest.raises(SetupError, match="--like DEST --match reinhard"):
        stainops.audit(dest, "encoders:means", compare="reinhard", engine="inline")


def test_a_confounded_cohort_is_called_so(cohort, dest, encoders):
    lines = [f"slide{number}.tiff,{'tumour' if number < 3 else 'normal'}" for number in range(9)]
    (table := dest.parent / "tied.csv").write_text("\n".join(["slide,label", *lines]))
    run_here(cohort / "source", dest, table=table)
    stainops.write_tiles(dest)
    printed = run_audit(dest)
    assert "The cohort is confounded" in printed
    assert "The shortcut test was not taken" in printed


def test_earlier_audits_stay_in_the_report_and_forget_erases_a_name_from_them(dest, encoders):
    score = {"value": 0.625, "low": 0.5, "high": 0.75}
    as_in_format_2 = {
        **{"encoder": "an-old-encoder", "revision": "", "index": "tiles.parquet", "seed": 0},
        **{"made": "2020-01-01T00:00:00+00:00", "tiles": 16, "patients": 4, "centres": 2, "classes": 0},
        "centre_guessed": {"raw": score, "normalized": score, "change": score, "effect": "hurt"},
        **{"shows_centre": True, "robustness": None, "label_auc": None, "verdict": "hurt", "findings": []},
        "notices": ["1 centres ('centre-a') have a single patient, and are left out", "tiles are resized"],
    }
    (dest / "audit.json").write_text(json.dumps(as_in_format_2))
    for name in ("p99", "reinhard"):
        run_audit(dest, f"--compare={name}")
    (dest / "audits/damaged.json").write_text("{")
    CliRunner().invoke(app, ["forget", str(dest), "--patient=patient0", "--yes"])

    audits, report = read_audits(Dataset.open(dest).root), (dest / "report.html").read_text()
    assert [audit.name for audit in audits] == ["reinhard", "p99", "normalized"]
    assert all(audit.headline in report for audit in audits)
    assert "0.625 (0.500 to 0.750)" in report
    assert audits[-1].notices == ["tiles are resized"]
    assert "single patient" not in report


def test_one_centre_cannot_be_audited(cohort):
    index = pd.read_parquet(cohort / "dest/tiles.parquet").query("slide_id < 'centre-b/slide4'")
    with pytest.raises(SetupError, match="two centres with 2 patients each, and the index has 1"):
        draw_sample(Dataset.open(cohort / "dest"), IndexReader(index), 100, 0)
