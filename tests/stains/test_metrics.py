"""The metrics, against values worked by hand and against scikit-image."""

import numpy as np
import pytest
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from stainops.stains import metrics
from stainops.stains.vectors import angle
from tests.support.archives import field

IMAGE = field()[:96, :96]
NOISY = (IMAGE + np.random.default_rng(0).normal(0, 12, IMAGE.shape)).clip(0, 255).astype(np.uint8)
AXES = np.eye(3)


def test_angle_ignores_length_and_is_exact_when_small():
    assert angle(AXES[:, :2], np.array([[5, 1], [5, 0], [0, 0]])) == pytest.approx([45, 90])
    assert angle(AXES[0], np.array([1, 1e-9, 0])) == pytest.approx(np.degrees(1e-9))


def test_relative_square_error():
    assert metrics.relative_square_error(AXES[:, :2], AXES[:, [0, 2]]) == pytest.approx(1)
    assert metrics.relative_square_error(2 * AXES, AXES) == pytest.approx(0.5)


def test_residual_share():
    assert metrics.residual_share(np.array([[0, 4.0, 3]]), AXES[:, :2]) == pytest.approx(0.6)
    assert metrics.residual_share(np.zeros((4, 3)), AXES[:, :2]) == 0


def test_nmi_is_the_median_over_the_p95():
    ramp = np.arange(100, 201)[:, None] + [-50, 0, 50]
    assert metrics.nmi(ramp.astype(np.uint8)) == pytest.approx(150 / 195)


def test_psnr_is_scikit_images():
    assert metrics.psnr(NOISY, IMAGE) == pytest.approx(peak_signal_noise_ratio(IMAGE, NOISY))
    assert metrics.psnr(IMAGE, IMAGE) == np.inf


def test_qssim_of_grey_images_is_ssim():
    _, expected = structural_similarity(
        NOISY[..., 1], IMAGE[..., 1], gaussian_weights=True, use_sample_covariance=False, full=True
    )
    found = metrics.qssim(NOISY[..., [1, 1, 1]], IMAGE[..., [1, 1, 1]])
    assert found == pytest.approx(np.abs(expected).mean(), abs=1e-6)


def test_qssim_falls_with_noise_in_colour_alone():
    tint = np.random.default_rng(0).integers(-20, 21, (96, 96, 1)) * [1, 0, -1]
    assert metrics.qssim(IMAGE, IMAGE) == pytest.approx(1)
    assert metrics.qssim((IMAGE + tint).clip(0, 255).astype(np.uint8), IMAGE) < 0.95
