import numpy as np
import pytest
from scipy import ndimage

from stainops.slides.masks.parts import Parts


@pytest.mark.parametrize("diagonal", [False, True])
def test_parts_are_those_that_scipy_labels(diagonal):
    rng = np.random.default_rng(0)
    for share in np.linspace(0, 1, 60):
        shape = rng.integers(1, 50, 2)
        mask, other = rng.random(shape) < share, rng.random(shape) < 0.5
        labels, count = ndimage.label(mask, np.ones((3, 3)) if diagonal else None)
        parts = Parts(mask, diagonal=diagonal)
        np.testing.assert_array_equal(parts.paint(np.arange(parts.count) + 1), labels)
        np.testing.assert_array_equal(parts.areas, np.bincount(labels.ravel())[1:])
        np.testing.assert_array_equal(
            parts.areas_in(other), np.bincount(labels[other], minlength=count + 1)[1:]
        )
        boxes = ndimage.find_objects(labels)
        np.testing.assert_allclose(parts.lengths, [np.hypot(*labels[box].shape) for box in boxes])
