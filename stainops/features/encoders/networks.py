"""Running an encoder on batches of tiles, at an input size and a precision that a trial has proved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from stainops.errors import SetupError
from stainops.features.encoders.finding import Encoder, EncoderOutput, Usage, as_setup_error
from stainops.features.encoders.loading import load_model
from stainops.features.encoders.options import PrecisionChoice
from stainops.tiles.bags.encoder_record import Channels, Precision

_LEAST_COSINE = 0.9995  # This leaves a margin, so that real tiles stay above 0.999.
_TRIAL_TILES = 4
_STAIN_DENSITIES = ((0.65, 0.70, 0.29), (0.07, 0.99, 0.11))  # haematoxylin and eosin, in red, green and blue


class Network:
    """An encoder in memory, on a GPU if this process sees one. Call it with a batch of tiles."""

    def __init__(
        self, encoder: Encoder, precision: PrecisionChoice = "auto", trust_remote_code: bool = False
    ) -> None:
        self._preset, self._precision = encoder.preset, precision
        self._name = encoder.preset.name if encoder.preset else encoder.name
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._trials: dict[int, tuple[int, EncoderOutput]] = {}  # by tile size, the side to resize to
        with as_setup_error(f"cannot load the encoder {encoder.name}"):
            self._model = model = load_model(encoder, trust_remote_code)
            if isinstance(model.module, torch.nn.Module):
                model.module.to(self._device, torch.float32).eval()
            mean_and_sd = torch.tensor([model.mean, model.sd], device=self._device)
            self._mean, self._sd = 255 * mean_and_sd[..., None, None]

    def __call__(self, tiles: NDArray[np.uint8]) -> EncoderOutput:
        """Encode (n, 3, y, x) uint8 tiles. The first batch of each size, even an empty one, runs a trial."""
        if (size := tiles.shape[-1]) not in self._trials:
            with as_setup_error(f"{self._name} cannot take tiles of {size} px (see `stainops tiles --size`)"):
                self._trials[size] = self._trial(size)
        side, trial = self._trials[size]
        if not len(tiles):
            return trial
        with as_setup_error(f"{self._name} failed"):
            images, precision = torch.tensor(tiles, device=self._device), trial.usage.precision
            features = self._features(images, side, precision)
            if precision != "float32" and not features.isfinite().all():  # Some models overflow 16 bits.
                features = self._features(images, side, "float32")
        return trial._replace(features=self._finite(features).cpu().numpy())

    def _trial(self, size: int) -> tuple[int, EncoderOutput]:
        """Settle how tiles of a size are run. Return the side to resize them to, and an empty output."""
        images, model, notices = _trial_tiles(size).to(self._device), self._model, []
        side = self._input_side(images[:1])
        if side != size and not (self._preset and size in self._preset.sizes):
            notices.append(f"{self._name} takes only {side} px, so tiles of {size} px are resized")
        exact = self._finite(self._features(images, side, "float32"))
        precision = self._fastest() if self._precision == "auto" else self._precision
        if (
            precision != "float32"
            and (cosine := self._cosine(images, side, precision, exact)) < _LEAST_COSINE
        ):
            loss = f"in {precision}, {self._name} keeps a cosine of only {cosine:.4f} to float32"
            if self._precision == "auto":
                notices.append(f"{loss}, so float32 is used; --precision {precision} may be faster")
                precision = "float32"
            else:
                notices.append(loss)
        mean, sd = (cast(Channels, tuple(map(float, values))) for values in (model.mean, model.sd))
        usage = Usage(mean, sd, (self._preset and self._preset.crop) or side, model.pooling, precision)
        return side, EncoderOutput(exact[:0].cpu().numpy(), usage, notices)

    def _fastest(self) -> Precision:
        """Return the type in which this machine's hardware computes fastest."""
        if not isinstance(self._model.module, torch.nn.Module):
            return "float32"
        if self._device.type == "cpu":
            is_native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
            return "bfloat16" if is_native else "float32"
        precision = self._preset.precision if self._preset else "float16"
        lacks_it = precision == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False)
        return "float16" if lacks_it else precision

    def _cosine(self, images: torch.Tensor, side: int, precision: Precision, exact: torch.Tensor) -> float:
        """Return the least cosine between a tile's features in a precision and its exact ones."""
        try:
            features = self._features(images, side, precision)
        except (RuntimeError, TypeError):  # The model has an operation that lacks this type.
            if self._precision != "auto":
                raise SetupError(f"{self._name} cannot run in {precision}; give --precision auto") from None
            return 0
        cosines = functional.cosine_similarity(features, exact).nan_to_num()
        return float(cosines.where((features != exact).any(1), 1).min())

    def _input_side(self, image: torch.Tensor) -> int:
        """Return the side to give the model: the stated one, or the tile's own if it accepts that.

        No config says reliably whether a model accepts other sizes, so one image is tried.
        """
        size, trained_on, least = image.shape[-1], self._model.side, self._model.token_side
        if least is None:
            return trained_on or size
        if trained_on not in (None, size) and size >= least:
            try:
                self._features(image, size, "float32")
            except (AssertionError, RuntimeError, ValueError):
                return trained_on or size
        return size

    @torch.inference_mode()
    def _features(self, images: torch.Tensor, side: int, precision: Precision) -> torch.Tensor:
        try:
            batch = self._prepare(images, side)
            with _computing_in(precision, self._device):
                output = self._model.encode(batch)
        except torch.OutOfMemoryError:
            raise SetupError(f"{self._name} ran out of memory; lower --batch-size") from None
        features = torch.as_tensor(output) if isinstance(output, torch.Tensor | np.ndarray) else None
        if features is None or features.ndim < 2 or features.shape[:2].numel() != features.numel():
            what = type(output).__name__ if features is None else tuple(features.shape)
            raise SetupError(f"{self._name} must give one vector a tile, not {what}; pool it in a function")
        return features.flatten(1).float()

    def _prepare(self, images: torch.Tensor, side: int) -> torch.Tensor:
        """Resize, crop and standardise uint8 images into the model's input."""
        batch, preset = images.float(), self._preset
        if side != batch.shape[-1]:
            mode = preset.filter if preset else "bicubic"
            batch = functional.interpolate(batch, side, mode=mode, antialias=True)
            # The makers resize 8-bit images, in which a filter's overshoot is clipped.
            batch = batch.clamp(0, 255) if preset else batch
        if preset and preset.crop:
            start = (side - preset.crop) // 2
            batch = batch[..., start : start + preset.crop, start : start + preset.crop]
        return (batch - self._mean) / self._sd

    def _finite(self, features: torch.Tensor) -> torch.Tensor:
        if not features.isfinite().all():
            raise SetupError(f"{self._name} gave features that are not finite")
        return features


@contextmanager
def _computing_in(precision: Precision, device: torch.device) -> Iterator[None]:
    """Run the block in mixed precision. The weights, and the sums between layers, stay in float32."""
    if precision == "float32":
        yield
        return
    with torch.autocast(device.type, getattr(torch, precision)), _SensitiveInFloat32():
        yield


class _SensitiveInFloat32(torch.overrides.TorchFunctionMode):
    """Keeps float32 for the layer that reads the pixels and, on a CPU, for attention.

    Neither is slower for it, and DINOv2's worst tiles stray a third as far from their exact features.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        reads_pixels = func is functional.conv2d and args and args[0].shape[-3] == 3
        attends = func is functional.scaled_dot_product_attention and len(args) >= 3 and args[0].is_cpu
        if not (reads_pixels or attends):
            return func(*args, **kwargs or {})

        def widened(value: Any) -> Any:
            return value.float() if torch.is_tensor(value) and value.is_floating_point() else value

        with torch.autocast(args[0].device.type, enabled=False):
            return func(*map(widened, args), **{key: widened(value) for key, value in (kwargs or {}).items()})


def _trial_tiles(size: int) -> torch.Tensor:
    """Return (n, 3, size, size) uint8 tiles of blotches in the colours of H&E, from faint to dark.

    They are always the same, so that every worker comes to the same decision.
    """
    generator = torch.Generator().manual_seed(0)
    noises = (torch.rand(_TRIAL_TILES, 2, cells, cells, generator=generator) for cells in (8, 24, 96))
    stains = torch.stack([functional.interpolate(noise, size, mode="bilinear") for noise in noises]).prod(0)
    stains *= torch.linspace(0.5, 4, _TRIAL_TILES)[:, None, None, None]
    return (255 * 10 ** -torch.einsum("nsyx,sc->ncyx", stains, torch.tensor(_STAIN_DENSITIES))).byte()
