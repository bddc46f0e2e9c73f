"""An image of H&E, painted as other stains would have coloured the same tissue."""

import numpy as np
from scipy import ndimage

from stainops.stains.density import RGB, optical_density

_HE = np.array([[0.6, 0.74, 0.3], [0.17, 0.86, 0.48]])
_GLASS = 243

# The densities in place of haematoxylin, of eosin, and of eosin where the stain is taken up.
RESTAINS = {
    "trichrome": ([0.5, 0.65, 0.5], [0.15, 0.8, 0.55], [0.85, 0.55, 0.17]),
    "red chromogen": ([0.6, 0.62, 0.3], [0.14, 0.14, 0.07], [0.3, 1.2, 0.95]),
    "DAB": ([0.6, 0.62, 0.3], [0.14, 0.14, 0.07], [0.4, 0.85, 1.15]),
}


def restained(rgb: RGB, stain: str, *, seed: int = 0) -> RGB:
    """(y, x, 3) pixels in which random patches, a third of the tissue or so, have taken up `stain`."""
    rng = np.random.default_rng(seed)
    amounts = (optical_density(rgb, _GLASS) @ np.linalg.pinv(_HE)).clip(0)
    haematoxylin, eosin = np.split(amounts, 2, axis=-1)
    clouds = ndimage.gaussian_filter(rng.standard_normal(rgb.shape[:2]), 4)[..., None]
    taken = (clouds / clouds.std() + rng.uniform(-0.3, 0.4)).clip(0, 1)
    nuclear, plain, positive = np.array(RESTAINS[stain]) * rng.lognormal(0, 0.08, (3, 3))
    density = haematoxylin * nuclear + eosin * ((1 - taken) * plain + taken * positive)
    return np.rint(_GLASS * 10**-density).astype(np.uint8)
