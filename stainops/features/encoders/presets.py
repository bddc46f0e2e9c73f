"""The table of pathology encoders, each with the recipe that its makers describe.

A model's own config often leaves out how to build it, prepare its input or pool its output. Those facts are
stated here, as data. docs/encoders.md shows the table, and names its sources.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from stainops.tiles.bags.encoder_record import Channels, Pooling, Precision


@dataclass(frozen=True)
class Architecture:
    """The structure of a model."""

    library: Literal["timm", "transformers"]
    name: str
    """A model name of timm, or a class of transformers."""
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """For timm, the arguments to build it with. For transformers, what its config.json must say."""
    swiglu: bool = False
    """Whether to build timm's model with packed SwiGLU layers, which a config file cannot express."""


@dataclass(frozen=True)
class Preset:
    """A published encoder, and how its makers get features from it."""

    name: str
    hub_name: str
    """Its repository on Hugging Face."""
    architecture: Architecture
    pooling: Pooling
    mean: Channels
    sd: Channels
    licence: str
    sizes: tuple[int, ...] = (224,)
    """The tile sizes in pixels that it is meant for, the usual one first."""
    scales: tuple[float, ...] = (0.5,)
    """The µm per pixel that it is meant for, the usual one first. Empty means any."""
    side: int = 224
    """The side in pixels to which a tile is resized."""
    filter: Literal["bilinear", "bicubic"] = "bilinear"
    crop: int | None = None
    """The side of the square that is then taken from the middle."""
    precision: Precision = "float16"
    """The type to compute in on a GPU."""
    stamp_name: str | None = None
    """The `extractor` under which STAMP makes the same features."""
    trident_name: str | None = None


_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_CLIP = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_HALF = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_HIBOU = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
_LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
_FIVE_TO_FORTY = (0.5, 0.25, 1.0, 2.0)  # These are the scales of the objectives from 5x to 40x.
_NO_DERIVATIVES = "CC BY-NC-ND 4.0"


def _vit(name: str, swiglu: bool = False, **arguments: Any) -> Architecture:
    return Architecture("timm", name, {"img_size": 224, "weight_init": "skip"} | arguments, swiglu)


def _transformer(name: str, width: int, depth: int, patch: int, **more: Any) -> Architecture:
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "patch_size": patch}
    return Architecture("transformers", name, sizes | more)


def _kaiko(name: str, model: str, **arguments: Any) -> Preset:
    return Preset(
        f"kaiko-{name}", f"1aurent/{model}.kaiko_ai_towards_large_pathology_fms", _vit(model, **arguments),
        "class token", *_HALF, "Kaiko's, non-commercial",
        sizes=(224, 256), scales=_FIVE_TO_FORTY, trident_name=f"kaiko-{name}",
    )  # fmt: skip


def _lunit(name: str, model: str, method: str, trident_name: str | None = None) -> Preset:
    is_vit = model.startswith("vit")
    return Preset(
        f"lunit-{name}", f"1aurent/{model}.lunit_{method}",
        _vit(model) if is_vit else Architecture("timm", model),
        "class token" if is_vit else "mean", *_LUNIT, "Lunit's, non-commercial",
        scales=(0.5, 0.25), filter="bicubic", trident_name=trident_name,
    )  # fmt: skip


def _class_token_of(preset: Preset, stamp_name: str) -> Preset:
    name = f"{preset.name}-cls"
    return replace(preset, name=name, pooling="class token", stamp_name=stamp_name, trident_name=None)


# fmt: off
_TABLE = (
    Preset(
        "uni", "MahmoodLab/UNI", _vit("vit_large_patch16_224", init_values=1e-5),
        "class token", *_IMAGENET, _NO_DERIVATIVES,
        sizes=(256, 224), stamp_name="uni", trident_name="uni_v1",
    ),
    Preset(
        "uni2-h", "MahmoodLab/UNI2-h",
        _vit(
            "vit_giant_patch14_224", swiglu=True, embed_dim=1536, depth=24, num_heads=24, mlp_ratio=5.33334,
            init_values=1e-5, reg_tokens=8, no_embed_class=True,
        ),
        "class token", *_IMAGENET, _NO_DERIVATIVES,
        sizes=(256, 224), precision="bfloat16", stamp_name="uni2", trident_name="uni_v2",
    ),
    _virchow := Preset(
        "virchow", "paige-ai/Virchow",
        _vit("vit_huge_patch14_224", swiglu=True, mlp_ratio=5.3375, init_values=1e-5),
        "class token and mean", *_IMAGENET, "Apache 2.0",
        filter="bicubic", stamp_name="virchow-full", trident_name="virchow",
    ),
    _class_token_of(_virchow, stamp_name="virchow"),
    _virchow2 := Preset(
        "virchow2", "paige-ai/Virchow2",
        _vit("vit_huge_patch14_224", swiglu=True, mlp_ratio=5.3375, init_values=1e-5, reg_tokens=4),
        "class token and mean", *_IMAGENET, _NO_DERIVATIVES,
        scales=_FIVE_TO_FORTY, filter="bicubic", trident_name="virchow2",
    ),
    _class_token_of(_virchow2, stamp_name="virchow2"),
    Preset(
        "h-optimus-0", "bioptimus/H-optimus-0", _vit("vit_giant_patch14_reg4_dinov2"),
        "class token", *_BIOPTIMUS, "Apache 2.0", stamp_name="h-optimus-0", trident_name="hoptimus0",
    ),
    Preset(
        "h-optimus-1", "bioptimus/H-optimus-1", _vit("vit_giant_patch14_reg4_dinov2"),
        "class token", *_BIOPTIMUS, _NO_DERIVATIVES, stamp_name="h-optimus-1", trident_name="hoptimus1",
    ),
    Preset(
        "h0-mini", "bioptimus/H0-mini",
        _vit("vit_base_patch14_reg4_dinov2", swiglu=True, mlp_ratio=5.33334),
        "class token", *_BIOPTIMUS, _NO_DERIVATIVES, filter="bicubic", trident_name="h0-mini",
    ),
    Preset(
        "prov-gigapath", "prov-gigapath/prov-gigapath", _vit("vit_giant_patch14_dinov2", patch_size=16),
        "class token", *_IMAGENET, "Apache 2.0, for research",
        sizes=(256,), side=256, filter="bicubic", crop=224, stamp_name="gigapath", trident_name="gigapath",
    ),
    Preset(
        "phikon", "owkin/phikon", _transformer("ViTModel", 768, 12, 16),
        "class token", *_IMAGENET, "Owkin's, non-commercial", trident_name="phikon",
    ),
    Preset(
        "phikon-v2", "owkin/phikon-v2", _transformer("Dinov2Model", 1024, 24, 16),
        "class token", *_IMAGENET, "Owkin's, non-commercial", filter="bicubic", trident_name="phikon_v2",
    ),
    Preset(
        "midnight", "kaiko-ai/midnight", _transformer("Dinov2Model", 1536, 40, 14, use_swiglu_ffn=True),
        "class token and mean", *_HALF, "MIT",
        sizes=(224, 256), scales=_FIVE_TO_FORTY, trident_name="midnight12k",
    ),
    _kaiko("vits16", "vit_small_patch16_224"),
    _kaiko("vits8", "vit_small_patch8_224"),
    _kaiko("vitb16", "vit_base_patch16_224"),
    _kaiko("vitb8", "vit_base_patch8_224"),
    _kaiko("vitl14", "vit_large_patch14_reg4_dinov2", img_size=518, dynamic_img_size=True),
    _lunit("vits16", "vit_small_patch16_224", "dino"),
    _lunit("vits8", "vit_small_patch8_224", "dino", trident_name="lunit-vits8"),
    _lunit("bt", "resnet50", "bt"),
    _lunit("mocov2", "resnet50", "mocov2"),
    _lunit("swav", "resnet50", "swav"),
    # Hibou's own code adds registers to DINOv2. transformers has that model too, so the code need not run.
    Preset(
        "hibou-b", "histai/hibou-b",
        _transformer("Dinov2WithRegistersModel", 768, 12, 14, use_swiglu_ffn=True, num_register_tokens=4),
        "class token", *_HIBOU, "Apache 2.0", filter="bicubic",
    ),
    Preset(
        "hibou-l", "histai/hibou-L",
        _transformer("Dinov2WithRegistersModel", 1024, 24, 14, use_swiglu_ffn=True, num_register_tokens=4),
        "class token", *_HIBOU, "Apache 2.0", filter="bicubic", trident_name="hibou_l",
    ),
    Preset(
        "conch", "MahmoodLab/CONCH", _vit("vit_base_patch16_224", img_size=448),
        "attention", *_CLIP, _NO_DERIVATIVES,
        sizes=(512, 448, 256), scales=(0.5, 1.0), side=448, filter="bicubic",
        stamp_name="conch", trident_name="conch_v1",
    ),
    Preset(
        "plip", "vinid/plip", _transformer("CLIPModel", 768, 12, 32),
        "projection", *_CLIP, "None stated; for research", scales=(), filter="bicubic", stamp_name="plip",
    ),
)
# fmt: on
PRESETS = {preset.name: preset for preset in _TABLE}


def find_preset(name: str) -> Preset | None:
    """Return the first preset that has this name or hub name, in any letter case."""
    for preset in PRESETS.values():
        if name.lower() in map(str.lower, (preset.name, preset.hub_name)):
            return preset
    return None
