"""An encoder in memory: tiles in, features out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from stainops.errors import SetupError, some
from stainops.features.encoders import Encoded, Encoder, Factory, explained, require_extra, settings_in

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_UNUSED = ("mask_token", "num_batches_tracked")  # weights that only training reads


@dataclass(frozen=True)
class _Model:
    module: Any
    mean: Sequence[float] = (0, 0, 0)
    sd: Sequence[float] = (1, 1, 1)
    """Both of pixels from 0 to 1."""
    side: int | None = None
    """Of the images that it was trained on."""
    patch: int = 1
    pool: Callable[[Any], Any] = lambda output: getattr(output, "pooler_output", output)
    notice: str | None = None


class Network:
    """Loads an encoder once, onto a GPU if this process sees one, and is then called with batches."""

    def __init__(self, encoder: Encoder, trust_remote_code: bool = False) -> None:
        self._name = encoder.name
        self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self._sides: dict[int, int] = {}  # what the model is given, for each size of tile that it has taken
        with explained(f"cannot load the encoder {encoder.name}"):
            self._model = model = _load(encoder, trust_remote_code)
            if isinstance(model.module, torch.nn.Module):
                model.module.to(self._device, torch.float32).eval()
            self._mean, self._sd = (
                255 * torch.tensor([model.mean, model.sd]).to(self._device)[..., None, None]
            )

    def __call__(self, tiles: NDArray[np.uint8]) -> Encoded:
        """`tiles` are (n, 3, y, x)."""
        size, images = tiles.shape[-1], torch.tensor(tiles, device=self._device)
        refusal = f"cannot take tiles of {size} px (see `stainops tiles --size`)"
        with explained(f"{self._name} {'failed' if size in self._sides else refusal}"):
            side, is_mixed = self._sides.get(size) or self._side_for(images[:1]), self._device.type == "cuda"
            features = self._features(images, side, is_mixed)
            if is_mixed and not features.isfinite().all():  # some models overflow 16 bits
                features = self._features(images, side, False)
        self._sides[size] = side
        if not features.isfinite().all():
            raise SetupError(f"{self._name} gave features that are not finite")
        return Encoded(features.cpu().numpy(), side, self._model.notice)

    def _side_for(self, image: torch.Tensor) -> int:
        """A tile's own, unless the model takes only one. No config says that reliably, so it is tried."""
        size, trained_on = image.shape[-1], self._model.side
        if trained_on not in (None, size) and size >= self._model.patch:
            try:
                self._features(image, size, False)
            except torch.OutOfMemoryError:
                raise
            except (AssertionError, RuntimeError, ValueError):
                return trained_on or size
        return size

    @torch.inference_mode()
    def _features(self, images: torch.Tensor, side: int, is_mixed: bool) -> torch.Tensor:
        batch = (images - self._mean) / self._sd
        if side != batch.shape[-1]:
            batch = torch.nn.functional.interpolate(batch, side, mode="bicubic", antialias=True)
        try:
            with torch.autocast("cuda", torch.float16, enabled=is_mixed):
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
        return _of_timm(module) if hasattr(module, "pretrained_cfg") else _Model(module)
    folder = encoder.folder()
    if not (config := settings_in(folder, "config.json")):
        raise SetupError(f"{encoder.name} has no config.json; load it yourself, in a module:function")
    if "architecture" in config:
        require_extra("timm")
        import timm

        return _of_timm(timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=0))
    return _of_transformers(encoder.name, folder, config, trust_remote_code)


def _of_timm(module: Any) -> _Model:
    config = module.pretrained_cfg
    patch = max(getattr(getattr(module, "patch_embed", None), "patch_size", [1]))
    return _Model(module, config["mean"], config["std"], config["input_size"][-1], patch)


def _of_transformers(name: str, folder: Path, config: Mapping[str, Any], trust_remote_code: bool) -> _Model:
    require_extra("transformers")
    import transformers

    has_own_code = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if has_own_code and not trust_remote_code:
        raise SetupError(f"{name} comes with code of its own; read it, and then give --trust-remote-code")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    whole, loading = transformers.AutoModel.from_pretrained(
        folder, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    module = getattr(whole, "vision_model", whole)  # of CLIP and its kin
    if not has_own_code and module.main_input_name != "pixel_values":
        raise SetupError(f"{name} is not a model of images")
    # transformers fills what is missing with random numbers. A classifier's checkpoint has no pooler.
    missing = sorted(key for key in loading["missing_keys"] if not key.endswith(_UNUSED))
    if lost := [key for key in missing if not key.startswith("pooler.")]:
        raise SetupError(f"{name} lacks the weights {some(lost)}")

    def pool(output: Any) -> Any:
        if not missing and (pooled := getattr(output, "pooler_output", None)) is not None:
            return pooled
        if (hidden := getattr(output, "last_hidden_state", None)) is None:
            return output
        return hidden[:, 0] if hidden.ndim == 3 else hidden.mean((2, 3))

    processor = settings_in(folder, "processor_config.json").get("image_processor") or settings_in(
        folder, "preprocessor_config.json"
    )
    notice = None if processor else f"{name} does not state its mean and SD, so ImageNet's are used"
    sizes = getattr(module, "config", whole.config)
    side, patch = (int(np.max(getattr(sizes, field, None) or 0)) for field in ("image_size", "patch_size"))
    mean, sd = _mean_and_sd(processor)
    return _Model(module, mean, sd, side or None, patch, pool, notice)


def _mean_and_sd(processor: Mapping[str, Any]) -> list[list[float]]:
    """Read from the settings, as transformers' own processors need torchvision."""
    stated = processor.get("image_mean") or IMAGENET[0], processor.get("image_std") or IMAGENET[1]
    white = 255 * (processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1)
    pair = stated if processor.get("do_normalize", True) else (0, 1)
    return [(np.broadcast_to(values, 3) / white).tolist() for values in pair]
