"""Building an encoder's model with timm or transformers, with its input and its pooling.

Nothing is guessed. Every weight of the backbone must be found and used, and the mean and SD must be stated
by a preset, by the model's own files or by the user's function.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from stainops.errors import SetupError, quote_first
from stainops.features.encoders.finding import Encoder, Factory, read_config, require_extra, weights_file
from stainops.features.encoders.presets import Architecture, Preset
from stainops.tiles.bags.encoder_record import Pooling

_CURE = (
    "if it is one of the presets, give --encoder PRESET --weights PATH, and otherwise load it in a "
    "module:function (see docs/encoders.md)"
)
_PRESET_CURE = "check that these are its makers' weights"
# These take no part in a feature. A dense pooler is never trained by self-supervision or by a classifier.
_IDLE_WEIGHTS = ("mask_token", "num_batches_tracked", "pooler.dense.weight", "pooler.dense.bias")
_CONCH_UNUSED = ("proj_contrast", "attn_pool_caption.", "ln_caption.")
_CONCH_WIDTH, _CONCH_HEADS = 512, 8

State = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Model:
    """A loaded model, with what is needed to prepare its input."""

    module: Any
    encode: Callable[[torch.Tensor], Any]
    """The function from a batch of prepared images to their features."""
    pooling: Pooling
    mean: Sequence[float] = (0, 0, 0)
    sd: Sequence[float] = (1, 1, 1)
    """The SD of each channel. Like the mean, it is for pixels that run from 0 to 1."""
    side: int | None = None
    """The side in pixels of the images that the model was trained on, if it is known."""
    token_side: int | None = None
    """For a model that may take other sizes than `side`, the side of the least image that it could take."""


def load_model(encoder: Encoder, trust_remote_code: bool) -> Model:
    """Load a pinned encoder onto the CPU."""
    if isinstance(encoder, Factory):
        return _from_function(encoder)
    path = encoder.path()
    if encoder.preset:
        return _from_preset(encoder.preset, weights_file(path))
    if not (config := read_config(path, "config.json")):
        raise SetupError(f"{encoder.name} has no config.json; {_CURE}")
    if "architecture" in config:
        return _from_timm(encoder.name, path, config)
    return _from_transformers(encoder.name, path, config, trust_remote_code)


def build_with_timm(architecture: Architecture) -> Any:
    """Return a preset's model without a classifier. Its weights are still to be loaded."""
    require_extra("timm")
    import timm

    gated = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU} if architecture.swiglu else {}
    return timm.create_model(architecture.name, num_classes=0, **architecture.arguments, **gated)


class _Conch(torch.nn.Module):
    """CONCH's image encoder, in which one learned query attends to all tokens. The names are its weights'."""

    def __init__(self, trunk: Any) -> None:
        super().__init__()
        nn, width = torch.nn, trunk.num_features
        self.trunk, self.ln_contrast = trunk, nn.LayerNorm(_CONCH_WIDTH)
        attention = nn.MultiheadAttention(
            _CONCH_WIDTH, _CONCH_HEADS, kdim=width, vdim=width, batch_first=True
        )
        parts = {"attn": attention, "ln_q": nn.LayerNorm(_CONCH_WIDTH), "ln_k": nn.LayerNorm(width)}
        self.attn_pool_contrast: Any = nn.ModuleDict(parts)
        self.attn_pool_contrast.query = nn.Parameter(torch.empty(1, _CONCH_WIDTH))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        pool = self.attn_pool_contrast
        tokens = pool.ln_k(self.trunk.forward_features(images))
        query = pool.ln_q(pool.query).expand(len(images), 1, -1)
        return self.ln_contrast(pool.attn(query, tokens, tokens, need_weights=False)[0][:, 0].float())


def _from_preset(preset: Preset, file: Path) -> Model:
    load = _preset_in_timm if preset.architecture.library == "timm" else _preset_in_transformers
    return Model(*load(preset, file), preset.pooling, preset.mean, preset.sd, preset.side)


def _preset_in_timm(preset: Preset, file: Path) -> tuple[Any, Callable[[torch.Tensor], Any]]:
    name, state, module = f"{file} as {preset.name}", _read_state(file), build_with_timm(preset.architecture)
    if preset.pooling == "attention":
        visual = {key.removeprefix("visual."): state[key] for key in state if key.startswith("visual.")}
        used = {key: tensor for key, tensor in visual.items() if not key.startswith(_CONCH_UNUSED)}
        _load_state(name, conch := _Conch(module), used, _PRESET_CURE)
        return conch, conch
    # Only the names of DINOv2's own code are converted. timm would also resample another model's weights.
    state = _converted_by_timm(state, module) if "register_tokens" in state else state
    _load_state(name, module, _without_classifier(state, module), _PRESET_CURE)
    if preset.pooling == "mean":
        return module, module
    return module, lambda x: _pool_tokens(
        module.forward_features(x), preset.pooling, module.num_prefix_tokens
    )


def _preset_in_transformers(preset: Preset, file: Path) -> tuple[Any, Callable[[torch.Tensor], Any]]:
    if not (stated := read_config(file.parent, "config.json")):
        raise SetupError(f"{preset.name} needs its config.json beside {file}; copy it from {preset.hub_name}")
    kind, name = getattr(_transformers(), preset.architecture.name), f"{file} as {preset.name}"
    config = kind.config_class(**{k: v for k, v in stated.items() if k not in ("model_type", "auto_map")})
    for key, value in preset.architecture.arguments.items():
        if (found := getattr(getattr(config, "vision_config", config), key)) != value:
            raise SetupError(f"cannot load {name}: its config has {key} {found}, not {value}; {_PRESET_CURE}")
    module, loading = kind.from_pretrained(
        None, config=config, state_dict=_read_state(file), output_loading_info=True
    )
    _require_all_weights(name, _PRESET_CURE, loading["missing_keys"], loading["unexpected_keys"])
    if preset.pooling == "projection":
        return module, lambda x: _projection(module, x)
    prefix = 1 + getattr(config, "num_register_tokens", 0)
    return module, lambda x: _pool_tokens(module(x).last_hidden_state, preset.pooling, prefix)


def _pool_tokens(tokens: torch.Tensor, pooling: Pooling, prefix: int) -> torch.Tensor:
    """Pool (n, tokens, d), of which the first `prefix` are the class token and the registers."""
    if pooling == "class token":
        return tokens[:, 0]
    return torch.cat([tokens[:, 0], tokens[:, prefix:].float().mean(1)], dim=1)


def _from_function(encoder: Factory) -> Model:
    module, stated = encoder.model()
    if stated:
        return Model(module, module, "model's output", stated.mean, stated.sd, stated.size)
    if not hasattr(module, "pretrained_cfg"):
        return Model(module, module, "model's output")
    # Unless the config came with the weights, it describes timm's default weights, whichever were loaded.
    if module.pretrained_cfg.get("source") not in ("hf-hub", "local-dir"):
        raise SetupError(
            f"{encoder.name} returns a timm model, whose mean and SD depend on its weights; state them by "
            'returning {"model": model, "mean": (R, G, B), "sd": (R, G, B), "size": 224}'
        )
    return _timm_model(module, module.pretrained_cfg)


def _from_timm(name: str, folder: Path, config: Mapping[str, Any]) -> Model:
    require_extra("timm")
    import timm

    if not {"mean", "std"} <= (stated := config.get("pretrained_cfg", config)).keys():
        raise SetupError(f"{name} does not state its mean and SD; {_CURE}")
    # timm's own loading lets weights be missing or unused whenever it drops a classifier.
    module = timm.create_model(f"local-dir:{folder}", num_classes=0)
    state = _without_classifier(_read_state(weights_file(folder)), module)
    if _shapes(state) != _shapes(module.state_dict()):
        state = _without_classifier(_converted_by_timm(state, module), module)
    _load_state(name, module, state, _CURE)
    return _timm_model(module, stated)


def _timm_model(module: Any, config: Mapping[str, Any]) -> Model:
    embedding = getattr(module, "patch_embed", None)
    side = (getattr(embedding, "img_size", None) or config.get("input_size") or [None])[-1]
    token_side = int(np.max(getattr(embedding, "patch_size", 1)))
    return Model(module, module, "model's output", config["mean"], config["std"], side, token_side)


def _converted_by_timm(state: State, module: Any) -> State:
    """Return weights under timm's present names, if it has a conversion for this family of models."""
    convert = getattr(sys.modules[type(module).__module__], "checkpoint_filter_fn", None)
    return convert(state, module) if convert else state


def _without_classifier(state: State, module: Any) -> State:
    heads, named = module.get_classifier(), module.pretrained_cfg.get("classifier") or ()
    heads = heads if isinstance(heads, tuple) else (heads,)
    names = {name for name, part in module.named_modules() if part in heads}
    prefixes = tuple(f"{name}." for name in names.union([named] if isinstance(named, str) else named))
    return {key: tensor for key, tensor in state.items() if not key.startswith(prefixes)}


def _from_transformers(name: str, folder: Path, config: Mapping[str, Any], trust_remote_code: bool) -> Model:
    transformers, own_classes = _transformers(), config.get("auto_map", {})
    # Code of its own may differ from the built-in model of the same type, as Hibou's does from DINOv2.
    is_unknown = config.get("model_type") not in transformers.CONFIG_MAPPING
    has_own_code = bool(own_classes) and (is_unknown or "AutoModel" in own_classes)
    if has_own_code and not trust_remote_code:
        raise SetupError(f"{name} comes with code of its own; read it, and then give --trust-remote-code")
    # The class that saved the weights has a place for each of them, those of a head included.
    saved_by = "AutoModel" if has_own_code else (config.get("architectures") or ["AutoModel"])[0]
    whole, loading = getattr(transformers, saved_by, transformers.AutoModel).from_pretrained(
        folder, trust_remote_code=trust_remote_code, output_loading_info=True
    )
    projects = hasattr(whole, "get_image_features") or hasattr(whole, "visual_projection")
    module = whole if projects or has_own_code else getattr(whole, "vision_model", whole.base_model)
    if not (has_own_code or projects or module.main_input_name == "pixel_values"):
        raise SetupError(f"{name} is not a model of images")
    # transformers fills missing weights with random numbers, which is harmless only in an unused head.
    prefix = next(f"{path}.".lstrip(".") for path, part in whole.named_modules() if part is module)
    missing = [key for key in loading["missing_keys"] if key.startswith(prefix)]
    _require_all_weights(name, _CURE, missing, loading["unexpected_keys"])

    mean, sd = _mean_and_sd(name, folder)
    sizes = getattr(whole.config, "vision_config", whole.config)
    side, token_side = (int(np.max(getattr(sizes, key, None) or 0)) for key in ("image_size", "patch_size"))
    if projects:
        return Model(
            module, lambda x: _projection(module, x), "projection", mean, sd, side or None, token_side
        )
    pooling, pool = _pooling_of(name, module, side or 224)
    return Model(module, lambda x: pool(module(x)), pooling, mean, sd, side or None, token_side)


def _pooling_of(name: str, module: Any, side: int) -> tuple[Pooling, Callable[[Any], Any]]:
    """Return how a transformers model is pooled. Only its output shows what it offers, so it is run once."""
    with torch.no_grad():
        output = module.float().eval()(torch.zeros(1, 3, side, side))
    is_dense = hasattr(getattr(module, "pooler", None), "dense")
    if getattr(output, "pooler_output", None) is not None and not is_dense:
        return "pooler", lambda output: output.pooler_output
    if (hidden := getattr(output, "last_hidden_state", None)) is None:
        return "model's output", lambda output: output
    if hidden.ndim == 4:
        return "mean", lambda output: output.last_hidden_state.mean((2, 3))
    if not any(key.endswith(("cls_token", "class_embedding")) for key in module.state_dict()):
        raise SetupError(f"{name} has neither a trained pooler nor a class token; {_CURE}")
    return "class token", lambda output: output.last_hidden_state[:, 0]


def _projection(module: Any, images: torch.Tensor) -> Any:
    """Return the image features of CLIP and its like, in the space that they share with text."""
    if not hasattr(module, "get_image_features"):
        return module(images).image_embeds
    output = module.get_image_features(pixel_values=images)
    return getattr(output, "pooler_output", output)


def _mean_and_sd(name: str, folder: Path) -> list[list[float]]:
    """Return the mean and the SD of each channel, for pixels from 0 to 1, from an image processor's config.

    transformers' own processors are not used, because they need torchvision.
    """
    processor = read_config(folder, "processor_config.json").get("image_processor")
    processor = processor or read_config(folder, "preprocessor_config.json")
    pair: tuple[Any, Any] = processor.get("image_mean"), processor.get("image_std")
    pair = pair if processor.get("do_normalize", True) else (0, 1)
    if None in pair:
        raise SetupError(f"{name} does not state its mean and SD in a preprocessor_config.json; {_CURE}")
    white = 255 * processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 255
    return [(np.broadcast_to(values, 3) / white).round(8).tolist() for values in pair]


def _transformers() -> Any:
    require_extra("transformers")
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def _read_state(file: Path) -> State:
    """Read a file of weights without running any code that it may hold."""
    try:
        if file.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(file)
        state = torch.load(file, map_location="cpu", weights_only=True)
        state = state.get("state_dict", state)
        return {key.removeprefix("module."): tensor for key, tensor in state.items()}
    except Exception as error:
        raise SetupError(
            f"{file} is not a whole file of plain weights ({type(error).__name__}); copy it again"
        ) from error


def _shapes(state: State) -> dict[str, Any]:
    return {key: getattr(tensor, "shape", None) for key, tensor in state.items()}


def _load_state(name: str, module: torch.nn.Module, state: State, cure: str) -> None:
    found, needed = _shapes(state), _shapes(module.state_dict())
    misshapen = [key for key in found if needed.get(key, found[key]) != found[key]]
    _require_all_weights(name, cure, needed.keys() - found, found.keys() - needed, misshapen)
    module.load_state_dict(state, strict=False)


def _require_all_weights(
    name: str, cure: str, missing: Iterable[str], unused: Iterable[str], misshapen: Iterable[str] = ()
) -> None:
    faults = {"lacks the weights": missing, "has no use for": unused, "needs another shape of": misshapen}
    for fault, keys in faults.items():
        if named := sorted(key for key in keys if not key.endswith(_IDLE_WEIGHTS)):
            raise SetupError(f"cannot load {name}: the model {fault} {quote_first(named)}; {cure}")
