"""Features of a new slide, in this process."""

import os
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from stainops.training.features.encoders import find_encoder


def load_encoder(
    encoder: str | os.PathLike[str], *, trust_remote_code: bool = False
) -> Callable[[NDArray[np.uint8]], NDArray[np.float32]]:
    """The function that `embed` applies: from (n, 3, y, x) uint8 tiles to (n, d) float32 features.

    `encoder` is named as for `embed`. To get the very weights of a set of features from Hugging Face, add
    "@" and the revision in its features.json.

        encode = stainops.load_encoder("facebook/dinov2-small")
        features = [encode(images) for images in preprocessor.tiles("new.svs").batches(32)]
    """
    pinned = find_encoder(os.fspath(encoder)).pinned(None)
    from stainops.training.features.networks import Network  # only now is torch known to be there

    network = Network(pinned, trust_remote_code)
    return lambda tiles: network(tiles).features
