"""`stainops.load_encoder`: an encoder as a plain function in this process, for slides in no dataset."""

import os
from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError
from stainops.features.encoders.finding import (
    Encoder,
    Factory,
    Hub,
    find_encoder,
    local_weights,
    other_use_of_weights,
    require_extra,
)
from stainops.features.encoders.options import EncoderOptions, PrecisionChoice
from stainops.features.encoders.presets import find_preset
from stainops.notices import notify
from stainops.tiles.bags.encoder_record import EncoderRecord


class HasEncoder(Protocol):
    """Something that carries the record of an encoder, as a `Preprocessor` may."""

    @property
    def encoder(self) -> EncoderRecord | None: ...


def load_encoder(
    encoder: str | os.PathLike[str] | EncoderRecord | HasEncoder,
    *,
    weights: str | os.PathLike[str] | None = None,
    precision: PrecisionChoice = "auto",
    trust_remote_code: bool = False,
) -> Callable[[NDArray[np.uint8]], NDArray[np.float32]]:
    """Load an encoder in this process, and return the function that `embed` applies to tiles.

    Use it with `Preprocessor.tiles(...).batches(...)` to get the features of a new slide.

    Args:
        encoder: A preset, a Hugging Face or timm name, a local folder, or "module:function". It may also be
            the record of a feature set's encoder, or a `Preprocessor` that carries one. Then exactly that
            encoder is loaded, and any other weights are refused.
        weights: A local file or folder with a preset's weights. A record holds no path, so for one that was
            made from local files or a function, give that folder, file or "module:function" here again.
        precision: "auto", "float32", "bfloat16" or "float16". For a record of float32, "auto" is float32.
        trust_remote_code: Run the Python code that comes with a model.

    Returns:
        A function from (n, 3, y, x) uint8 tiles to (n, d) float32 features. It uses a GPU if there is one.

    Raises:
        SetupError: The extra `embed` is missing, or the encoder cannot be found or loaded, or differs from
            the record.

    Example:
        >>> encode = stainops.load_encoder("facebook/dinov2-small")
        >>> encode(np.zeros((2, 3, 224, 224), np.uint8)).shape
        (2, 384)
    """
    require_extra("torch")
    record = None if isinstance(encoder, str | os.PathLike) else _record_of(encoder)
    name = record.name if record else encoder
    options = EncoderOptions.checked(encoder=name, weights=weights, precision=precision)
    found = (
        _find_recorded(record, options.weights) if record else find_encoder(options.encoder, options.weights)
    )
    pinned = found.pin(None)
    if record and (
        pinned.revision != (record.revision if isinstance(pinned, Hub) else record.digest)
        or other_use_of_weights(pinned, record.name, record)
    ):
        raise SetupError(f"{pinned.name} is not the encoder that was recorded, which is {record}")
    # This imports torch, so it comes after the check that explains a missing extra.
    from stainops.features.encoders.networks import Network

    is_exact = record and record.precision == "float32" and precision == "auto"
    network = Network(pinned, "float32" if is_exact else precision, trust_remote_code)
    sizes_seen = set()

    def encode(tiles: NDArray[np.uint8]) -> NDArray[np.float32]:
        output = network(tiles)
        if (size := tiles.shape[-1]) not in sizes_seen:
            if record and (difference := record.difference(record.replace(**output.usage._asdict()))):
                raise SetupError(f"{record.name} was recorded with {difference}")
            for notice in output.notices:
                notify(notice)
            sizes_seen.add(size)
        return output.features

    return encode


def _record_of(holder: EncoderRecord | HasEncoder) -> EncoderRecord:
    if not isinstance(record := getattr(holder, "encoder", holder), EncoderRecord):
        raise SetupError(f"this {type(holder).__name__} carries no encoder; give the encoder's name")
    return record


def _find_recorded(record: EncoderRecord, weights: str | None) -> Encoder:
    """Return the encoder of a record. It may come from a stranger, so it never chooses the code to run."""
    preset = find_preset(record.preset) if record.preset else None
    if record.preset and not preset:
        raise SetupError(f"this version of stainops has no preset {record.preset}; upgrade it")
    if record.source == "function":
        if weights and isinstance(factory := find_encoder(weights), Factory):
            return factory
        raise SetupError(
            f"the encoder is the function {record.name}; give it again as weights='FILE.py:NAME'"
        )
    if weights is not None:
        return local_weights(weights, preset)
    if record.source == "files":
        raise SetupError(f"the encoder came from the local {record.name}; give its path again as weights=")
    return Hub(record.name, record.revision, preset)
