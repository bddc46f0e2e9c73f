import numpy as np
import pytest

from stainops.pipeline.summarize import find_drift
from tests.support.slide_rows import slide_row


def slides(prefix, count, rng, nmi=0.75, turn=0.0):
    for number in range(count):
        eosin = np.radians(60 + turn + rng.normal(0, 1))
        yield slide_row(
            f"{prefix}{number}",
            "north",
            nmi_before=nmi + rng.normal(0, 0.02),
            haematoxylin=[0.6, 0.8, 0.0],
            eosin=[np.cos(eosin), np.sin(eosin), 0.0],
        )


def drifted(seed, earlier=20, **change):
    rng = np.random.default_rng(seed)
    new = list(slides("new", 3, rng, **change))
    return find_drift([*slides("old", earlier, rng), *new], {row.slide_id for row in new})


def test_a_steady_centre_raises_few_alarms():
    assert sum(bool(drifted(seed)) for seed in range(200)) <= 2


@pytest.mark.parametrize(
    ("change", "measure", "shift"), [({"nmi": 0.6}, "NMI", 0.15), ({"turn": 8}, "eosin angle", 8)]
)
def test_a_change_is_named_and_measured(change, measure, shift):
    [drift] = drifted(0, **change)
    assert (drift.centre, drift.measure, drift.shift) == ("north", measure, pytest.approx(shift, rel=0.25))


def test_a_centre_without_a_history_cannot_drift():
    assert drifted(0, earlier=2, nmi=0.3) == []
