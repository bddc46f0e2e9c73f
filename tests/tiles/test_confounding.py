import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from stainops.tiles.confounding import measure_confounding
from stainops.tiles.targets import Target
from tests.support.scene import Scene
from tests.support.slide_rows import slide_row


def cohort(centres, labels, **columns):
    return [
        slide_row(
            f"s{n}",
            str(centre),
            patient=f"p{n}",
            label=str(label),
            columns={k: str(v[n]) for k, v in columns.items()},
        )
        for n, (centre, label) in enumerate(zip(centres, labels, strict=True))
    ]


@given(st.integers(0, 1000))
def test_the_auc_is_that_of_each_centres_share(seed):
    rng = np.random.default_rng(seed)
    centres = rng.integers(0, 4, 60)
    labels = rng.random(60) < 0.25 + centres / 6
    shares = [labels[centres == centre].mean() for centre in centres]
    assert measure_confounding(Target(), cohort(centres, labels)).auc == pytest.approx(
        roc_auc_score(labels, shares)
    )


@pytest.mark.parametrize(("patients", "centres"), [(40, 2), (60, 25), (200, 6)])
def test_labels_that_ignore_the_centre_are_rarely_called_confounded(patients, centres):
    rng = np.random.default_rng(0)
    cohorts = (cohort(rng.integers(0, centres, patients), rng.integers(0, 2, patients)) for _ in range(20))
    assert sum(measure_confounding(Target(), rows).is_confounded for rows in cohorts) <= 2


def test_a_patient_counts_once_however_many_slides_they_have():
    rows = cohort("aabb", "xyxy")
    many = [row.replace(slide_id=f"{row.slide_id}-{n}") for row in rows[::3] for n in range(50)]
    assert measure_confounding(Target(), rows + many).auc == 0.5


@pytest.mark.parametrize("target", [Target(("t",), "number"), Target(("t", "e"), "time and event")])
def test_numbers_and_survival_can_be_confounded(target):
    times, events = np.arange(40), np.ones(40, int)
    assert measure_confounding(target, cohort(times // 20, events, t=times, e=events)).is_confounded
    assert not measure_confounding(target, cohort(times % 2, events, t=times, e=events)).is_confounded


def test_tiles_and_the_report_say_so(tmp_path):
    scene, names = Scene(tmp_path), [f"{'ab'[n % 2]}/s{n}.tif" for n in range(4)]
    for seed, name in enumerate(names):
        scene.put(name, seed)
    for labels, is_confounded in (("xyxy", True), ("xxyy", False)):
        lines = (f"{name},p{n},{labels[n]}" for n, name in enumerate(names))
        scene.run(table=scene.csv("slide,patient,label", *lines), outputs="none")
        scene.tiles(size=64, focus_samples=0)
        for text in (" ".join(scene.summary.notices), (scene.dest / "report.html").read_text()):
            assert (
                "is confounded" in text and "AUC of 1.00" in text and "--whole-centres" in text
            ) == is_confounded
