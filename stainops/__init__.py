"""Make archives of H&E whole-slide images ready for machine learning.

Names are imported on first use, so that `import stainops` costs nothing.
"""

from importlib import import_module
from typing import Any

# The module that defines each exported name.
_HOMES = {
    "run": "pipeline.run",
    "fit": "api",
    "separate": "api",
    "normalize": "api",
    "Normalizer": "normalizer",
    "posterior": "api",
    "single_stains": "api",
    "load_profile": "api",
    "StainProfile": "stains.profile",
    "write_tiles": "report.refresh",
    "embed": "features.embed",
    "audit": "features.audit",
    "share": "features.share.sharing",
    "describe_method": "report.method",
    "load_encoder": "features.encoders.local",
    "StainJitter": "training.augmentation",
    "Preprocessor": "training.preprocessor",
    "TileDataset": "training.tile_dataset",
    "BagDataset": "training.bag_dataset",
    "open_slide": "training.arrays",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *_HOMES])
