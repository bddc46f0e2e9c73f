import numpy as np


def assert_within_jpegs_error(rgb, planes):
    """Which a swap of channels, or a shift by one pixel, exceeds."""
    expected = planes.transpose(1, 2, 0).astype(np.float32)
    tissue = expected.min(axis=2) < 220
    error = np.asarray(rgb)[..., :3] - expected
    assert np.abs(error.mean(axis=(0, 1))).max() < 0.6
    assert np.abs(error[tissue]).mean() < 0.7 * np.abs(np.roll(expected, 1, axis=1) - expected)[tissue].mean()
    assert np.abs(error[~tissue]).mean() < 1.5
