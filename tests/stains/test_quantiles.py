import numpy as np
import pytest

from stainops.stains.quantiles import median, quantile


@pytest.mark.parametrize("shape", [(1,), (2,), (501,), (3, 1), (3, 400)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32, np.float64])
def test_quantiles_are_numpys_and_leave_their_input_alone(shape, dtype):
    values = np.random.default_rng(0).uniform(0, 255, shape).astype(dtype)
    before = values.copy()
    for share in (0, 0.01, 0.25, 0.68, 0.9995, 1):
        np.testing.assert_allclose(quantile(values, share), np.quantile(values, share, axis=-1), rtol=1e-5)
    np.testing.assert_allclose(median(values), np.median(values, axis=-1), rtol=1e-6)
    np.testing.assert_array_equal(values, before)
