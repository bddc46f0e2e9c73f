"""Loading an encoder with torch, transformers or timm, and running it on batches of tiles."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stainops.errors import SetupError, quote_first
from stainops.features.encoders.finding import (
    Encoder,
    EncoderOutput,
    Factory,
    as_setup_error,
    read_config,
    require_extra,
)

_IMAGENET_MEAN, _IMAGENET_SD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_TRAINING_ONLY_WEIGHTS = ("mask_token", "num_batches_tracked")


@dataclass(frozen=True)
class _Model:
    """A loaded model, with what is needed to prepare its input and to pool its output."""

    module: Any
    mean: Sequence[float] = (0, 0, 0)
    sd: Sequence[float] = (1, 1, 1)
    """The SD of each channel. Like the mean, it is for pixels that run from 0 to 1."""
    side: int | None = None
    """The side in pixels of the images that the model was trained on, if it is known."""
    token_side: int = 1
    """The side in pixels of the squares into which a vision transformer cuts an image."""
    pool: Callable[[Any], Any] = lambda output: getattr(output, "pooler_output", output)
    notice: str | None = None


class Network:
    """An encoder in memory, on a GPU if this process sees one. Call it with a batch of tiles."""

    def __init__(self, encoder: Encoder, trust_remote_code: bool = False) -> None:
        self._name = encoder.name
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._sides: dict[int, int] = {}  # the side of the model's input, for each tile size that has worked
        with as_setup_error(f"cannot load the encoder {encoder.name}"):
            self._model = model = _load(encoder, trust_remote_code)
            if isinstance(model.module, torch.nn.Module):
                model.module.to(self._device, torch.float32).eval()
            mean_and_sd = torch.tensor([model.mean, model.sd], device=self._device)
            self._mean, self._sd = 255 * mean_and_sd[..., None, None]

    def __call__(self, tiles: NDArray[np.uint8]) -> EncoderOutput:
        """Encode (n, 3, y, x) uint8 tiles. On a GPU this uses mixed precision where it can."""
        size, images = tiles.shape[-1], torch.tensor(tiles, device=self._device)
        refusal = f"cannot take tiles of {size} px (see `stainops tiles --size`)"
        with as_setup_error(f"{self._name} {'failed' if size in self._sides else refusal}"):
            side = self._sides.get(size) or self._input_side(images[:1])
            use_float16 = self._device.type == "cuda"
            features = self._features(images, side, use_float16)
            if use_float16 and not features.isfinite().all():  # Some models overflow 16 bits.
                features = self._features(images, side, use_float16=False)
        self._sides[size] = side
        if not features.isfinite().all():
            raise SetupError(f"{self._name} gave features that are not finite")
        return EncoderOutput(features.cpu().numpy(), side, self._model.notice)

    def _input_side(self, image: torch.Tensor) -> int:
        """Return the side to give the model: the tile's own if it accepts that, or else its training size.

        No config says reliably whether a model accepts other sizes, so one image is tried.
        """
        size, trained_on = image.shape[-1], self._model.side
        if trained_on not in (None, size) and size >= self._model.token_side:
            try:
                self._features(image, size, use_float16=False)
            except torch.OutOfMemoryError:
                raise
            except (AssertionError, RuntimeError, ValueError):
                return trained_on or size
        return size

    @torch.inference_mode()
    def _features(self, images: torch.Tensor, side: int, use_float16: bool) -> torch.Tensor:
        batch = (images - self._mean) / self._sd
        if side != batch.shape[-1]:
            batch = torch.nn.functional.interpolate(batch, side, mode="bicubic", antialias=True)
        try:
            with torch.autocast("cuda", torch.float16, enabled=use_float16):
                output = self._model.pool(self._model.module(batch))
        except torch.OutOfMemoryError:
            raise SetupError(f"{self._name} ran out of memory; lower --batch-size") from None
        features = torch.as_tensor(output) if isinstance(output, torch.Tensor | np.ndarray) else None
        if features is None or features.ndim < 2 or features.shape[:2].numel() != features.numel():
            what = type(output).__name__ if features is None else tuple(features.shape)
            raise SetupError(f"{self._name} must give one vector a tile, not {what}; pool it in a function")
        return features.flatten(1).float()


def _load(encoder: Encoder, trust_remote_code: bool) -> _Model:
    if isinstance(encoder, Factory):
        module = encoder.model()
        return _from_timm(module) if hasattr(module, "pretrained_cfg") else _Model(module)
    folder = encoder.folder()
    if not (config := read_config(folder, "config.json")):
        raise SetupError(f"{encoder.name} has no config.json; load it yourself, in a module:function")
    if "architecture" in config:
        require_extra("timm")
        import timm

        return _from_timm(timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0))
    return _from_transformers(encoder.name, folder, config, trust_remote_code)


def _from_timm(module: Any) -> _Model:
    config = module.pretrained_cfg
    token_side = max(getattr(getattr(module, "patch_embed", None), "patch_size", [1]))
    return _Model(module, config["mean"], config["std"], config["input_size"][-1], token_side)


def _from_transformers(name: str, folder: Path, config: Mapping[str, Any], trust_remote_code: bool) -> _Model:
    require_extra("transformers")
    import transformers

    has_own_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if has_own_code and not trust_remote_code:
        raise SetupError(f"{name} comes with code of its own; read it, and then give --trust-remote-code")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    full_model, loading = transformers.AutoModel.from_pretrained(
        folder, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    module = getattr(full_model, "vision_model", full_model)  # CLIP and its like also have a text model.
    if not has_own_code and module.main_input_name != "pixel_values":
        raise SetupError(f"{name} is not a model of images")
    # transformers fills missing weights with random numbers. Only the pooler may be missing, as it is from a
    # classifier's checkpoint, and it is then not used.
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith(_TRAINING_ONLY_WEIGHTS))
    if lost := [key for key in missing if not key.startswith("pooler.")]:
        raise SetupError(f"{name} lacks the weights {quote_first(lost)}")

    def pool(output: Any) -> Any:
        if not missing and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled
        if (hidden := getattr(output, "last_hidden_state", None)) is None:
            return output
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))

    processor = read_config(folder, "processor_config.json").get("image_processor")
    processor = processor or read_config(folder, "preprocessor_config.json")
    notice = None if processor else f"{name} does not state its mean and SD, so ImageNet's are used"
    sizes = getattr(module, "config", full_model.config)
    side, token_side = (int(np.max(getattr(sizes, key, None) or 0)) for key in ("image_size", "patch_size"))
    mean, sd = _mean_and_sd(processor)
    return _Model(module, mean, sd, side or None, token_side, pool, notice)


def _mean_and_sd(processor: Mapping[str, Any]) -> list[list[float]]:
    """Return the mean and the SD of each channel, for pixels from 0 to 1, from an image processor's config.

    transformers' own processors are not used, because they need torchvision.
    """
    stated = processor.get("image_mean") or _IMAGENET_MEAN, processor.get("image_std") or _IMAGENET_SD
    white = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    pair = stated if processor.get("do_normalize", True) else (0, 1)
    return [(np.broadcast_to(values, 3) / white).tolist() for values in pair]
