"""Validation of matrices and profiles, and the transform between two profiles."""

import json
from itertools import product

import numpy as np
import pytest

from stainops.errors import RejectedError, SetupError
from stainops.stains.colour_map import ColourMap
from stainops.stains.matches.p99 import MAX_GAIN
from stainops.stains.profile import StainProfile, most_typical_index
from stainops.stains.vectors import RUIFROK, unit, validate_stains, with_residual

TYPED = {"matrix": [[0.65, 0.07], [0.70, 0.99], [0.29, 0.11]], "white": [240, 240, 240], "p99": [1, 0.5]}
# Both columns of the second are nearer to Ruifrok's eosin than to his haematoxylin, or as near.
PAIRS = [RUIFROK, unit(np.array([[0.41, 0.04], [0.79, 0.78], [0.46, 0.63]]))]


def profile(**changes):
    return StainProfile(**TYPED | changes)


@pytest.mark.parametrize("matrix", PAIRS)
def test_columns_in_any_order_sign_and_length_come_out_haematoxylin_first(matrix):
    for order, *scales in product(([0, 1], [1, 0]), (3, -1), (1, -0.2)):
        np.testing.assert_allclose(validate_stains(matrix[:, order] * scales), matrix)


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        ([np.nan, 1, 0], "not finite"),
        ([0, 0, 0], "zero"),
        ([0.635, 0.727, 0.26], "apart"),
        ([0.1, 0.2, 0.97], "not a colour of"),
        ([-0.3, 0.9, 0.3], "not a colour of eosin"),
    ],
)
def test_an_implausible_matrix_is_rejected_with_the_reason(second, reason):
    with pytest.raises(RejectedError, match=reason):
        validate_stains(np.column_stack([RUIFROK[:, 0], second]))


@pytest.mark.parametrize("changes", [{}, {"matrix": with_residual(RUIFROK), "p99": [1, 0.5, 0]}])
def test_a_profile_equals_itself_after_being_saved_even_with_a_bom(changes):
    saved = profile(**changes)
    np.testing.assert_allclose(np.linalg.norm(saved.matrix, axis=0), 1)
    assert StainProfile.from_json(b"\xef\xbb\xbf" + saved.model_dump_json().encode(), "p.json") == saved
    assert saved != profile(p99=[1, 0.6])


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"matrix": RUIFROK.T.tolist()}, "rows R, G, B"),
        ({"matrix": RUIFROK[:, ::-1].tolist()}, "haematoxylin first"),
        ({"matrix": (2 * RUIFROK).tolist()}, "length 1"),
        ({"matrix": [[1, 2], [3]]}, "equal length"),
        ({"matrix": np.column_stack([RUIFROK, [1, 0, 0]]).tolist()}, "cross product"),
        ({"white": [0.9, 0.9, 0.9]}, "white"),
        ({"p99": [1, 0]}, "p99"),
        ({"p99": [1, float("nan")]}, "finite"),
        ({"structures": [[0.2, 0], [0.3, 0], [0.2, 0]]}, "nuclei, stroma"),
        ({"tones": [[0.2, 0.1], [0.3, 0.2], [0.2, 0.1]]}, "six columns"),
        ({"lab": [[70, 20, -10], [10, -5, 5]]}, "SDs"),
    ],
)
def test_a_wrong_profile_is_refused_in_one_line(changes, reason):
    with pytest.raises(SetupError, match=f"^p.json is not a stain profile .*{reason}.*$"):
        StainProfile.from_json(json.dumps(TYPED | changes).encode(), "p.json")


def test_gain_is_the_ratio_of_p99s_within_its_bound():
    mild, extreme = (ColourMap(profile(p99=p99), profile()) for p99 in ([2, 0.25], [20, 0.01]))
    assert mild.scale(np.ones((2, 1, 1))).ravel().tolist() == [0.5, 2]
    assert extreme.scale(np.ones((2, 1, 1))).ravel() == pytest.approx([1 / MAX_GAIN, MAX_GAIN])
    assert (mild.flags, extreme.flags) == ((), ("gain bounded",))


def test_the_most_typical_profile_is_not_drawn_to_an_outlier():
    assert most_typical_index([profile(p99=[h, 0.5]) for h in (0.8, 9, 1.2, 1, 0.9)]) == 3
