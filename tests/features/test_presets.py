"""Each preset against its makers' recipe, which is written out here, on a small model with random weights."""

import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

import stainops
from stainops.cli import app
from stainops.errors import SetupError
from stainops.features.encoders.finding import Hub, find_encoder
from stainops.features.encoders.presets import PRESETS
from stainops.features.encoders.tiling import require_tiling
from stainops.notices import collect_notices
from tests.support.encoders import blotches, import_timm, least_cosine, require_equal

torch = pytest.importorskip("torch")

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
HALF = (0.5,) * 3, (0.5,) * 3
OPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
HIBOU = (0.7068, 0.5755, 0.7220), (0.1950, 0.2316, 0.1816)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
LINEAR, CUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
WIDTH, DEPTH = 48, 2  # The number of heads is not shrunk, because no weight's shape would show a wrong one.

PUBLISHED = {  # millions of parameters, and the length of a feature
    "uni": (303, 1024), "uni2-h": (681, 1536), "virchow": (632, 2560), "virchow-cls": (632, 1280),
    "virchow2": (632, 2560), "virchow2-cls": (632, 1280), "h-optimus-0": (1135, 1536),
    "h-optimus-1": (1135, 1536), "h0-mini": (86, 768), "prov-gigapath": (1135, 1536), "phikon": (86, 768),
    "phikon-v2": (303, 1024), "midnight": (1136, 3072), "kaiko-vits16": (21.7, 384),
    "kaiko-vits8": (21.7, 384), "kaiko-vitb16": (86, 768), "kaiko-vitb8": (86, 768),
    "kaiko-vitl14": (304, 1024), "lunit-vits16": (21.7, 384), "lunit-vits8": (21.7, 384),
    "lunit-bt": (23.5, 2048), "lunit-mocov2": (23.5, 2048), "lunit-swav": (23.5, 2048),
    "hibou-b": (86, 768), "hibou-l": (304, 1024), "conch": (86, 768), "plip": (151, 512),
}  # fmt: skip


def vit(patch, heads, *, gated=False, **arguments):
    timm = import_timm()
    gates = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU} if gated else {}
    sizes = {"patch_size": patch, "num_heads": heads, "embed_dim": WIDTH, "depth": DEPTH, "num_classes": 0}
    return timm.models.VisionTransformer(**sizes, **gates, **arguments)


def whole(model):
    return model, model


def dinov2(patch, heads, registers=0, **arguments):
    gates = {"gated": True, "mlp_ratio": 2.66667 * 2, "init_values": 1e-5}
    return whole(
        vit(patch, heads, reg_tokens=registers, no_embed_class=bool(registers), **gates, **arguments)
    )


def with_mean(tokens, first_patch):
    return torch.cat([tokens[:, 0], tokens[:, first_patch:].mean(1)], dim=-1)


def virchow(registers, pool):
    model = vit(14, 16, gated=True, mlp_ratio=5.3375, init_values=1e-5, reg_tokens=registers, global_pool="")
    return model, lambda x: pool(model(x))


def resnet():
    import_timm()
    from torchvision.models.resnet import Bottleneck, ResNet

    model = ResNet(Bottleneck, [1, 1, 1, 1])
    model.fc = torch.nn.Identity()
    return whole(model)


def transformer(kind, patch, pool, **more):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4, "patch_size": patch}
    model = getattr(transformers, f"{kind}Model")(getattr(transformers, f"{kind}Config")(**sizes, **more))
    return model, lambda x: pool(model(x))


def first_token(output):
    return output.last_hidden_state[:, 0]


def midnight():
    pool = lambda output: with_mean(output.last_hidden_state, 1)  # noqa: E731
    return transformer("Dinov2", 14, pool, use_swiglu_ffn=True, image_size=518)


def hibou():
    pool = lambda output: output.pooler_output  # noqa: E731
    return transformer("Dinov2WithRegisters", 14, pool, use_swiglu_ffn=True, num_register_tokens=4)


def plip():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH, "num_attention_heads": 4}
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config=sizes, text_config=sizes))
    return model, lambda x: model.visual_projection(model.vision_model(x).pooler_output)


def conch():
    """The features before the projection and without unit length, which its makers advise for bags."""
    nn, trunk = torch.nn, vit(16, 12, img_size=448)
    attn = nn.MultiheadAttention(512, 8, kdim=WIDTH, vdim=WIDTH)
    pool = nn.ModuleDict({"attn": attn, "ln_q": nn.LayerNorm(512), "ln_k": nn.LayerNorm(WIDTH)})
    pool.query = nn.Parameter(torch.randn(1, 512))
    norms = {"ln_contrast": nn.LayerNorm(512), "ln_caption": nn.LayerNorm(8)}
    visual = nn.ModuleDict({"trunk": trunk, "attn_pool_contrast": pool, **norms})
    visual.proj_contrast = nn.Parameter(torch.eye(512))

    def encode(images):
        tokens = pool.ln_k(trunk.forward_features(images))
        bias_q, bias_k, bias_v = attn.in_proj_bias.chunk(3)
        query = (attn.q_proj_weight @ pool.ln_q(pool.query)[0] + bias_q).view(8, 64)
        keys = (tokens @ attn.k_proj_weight.T + bias_k).unflatten(2, (8, 64))
        values = (tokens @ attn.v_proj_weight.T + bias_v).unflatten(2, (8, 64))
        shares = (torch.einsum("hd,nthd->nth", query, keys) / 64**0.5).softmax(1)
        return visual.ln_contrast(attn.out_proj(torch.einsum("nth,nthd->nhd", shares, values).flatten(1)))

    return nn.ModuleDict({"visual": visual, "text": nn.Linear(2, 2)}), encode


RECIPES = {  # the model, its mean and SD, and a tile's size, the side it is resized to, the filter, the crop
    "uni": (lambda: whole(vit(16, 16, init_values=1e-5)), IMAGENET, 256, 224, LINEAR),
    "uni2-h": (lambda: dinov2(14, 24, registers=8), IMAGENET, 256, 224, LINEAR),
    "virchow": (lambda: virchow(0, lambda tokens: with_mean(tokens, 1)), IMAGENET),
    "virchow-cls": (lambda: virchow(0, lambda tokens: tokens[:, 0]), IMAGENET),
    "virchow2": (lambda: virchow(4, lambda tokens: with_mean(tokens, 5)), IMAGENET),
    "virchow2-cls": (lambda: virchow(4, lambda tokens: tokens[:, 0]), IMAGENET),
    "h-optimus-0": (lambda: dinov2(14, 24, registers=4), OPTIMUS),
    "h-optimus-1": (lambda: dinov2(14, 24, registers=4), OPTIMUS),
    "h0-mini": (lambda: dinov2(14, 12, registers=4), OPTIMUS),
    "prov-gigapath": (lambda: dinov2(16, 24), IMAGENET, 256, 256, CUBIC, 224),
    "phikon": (lambda: transformer("ViT", 16, first_token), IMAGENET),
    "phikon-v2": (lambda: transformer("Dinov2", 16, first_token), IMAGENET),
    "midnight": (midnight, HALF, 256, 224, LINEAR),
    "kaiko-vits16": (lambda: whole(vit(16, 6)), HALF, 256, 224, LINEAR),
    "kaiko-vits8": (lambda: whole(vit(8, 6)), HALF),
    "kaiko-vitb16": (lambda: whole(vit(16, 12)), HALF),
    "kaiko-vitb8": (lambda: whole(vit(8, 12)), HALF),
    "kaiko-vitl14": (
        lambda: whole(
            vit(14, 16, img_size=518, dynamic_img_size=True, init_values=1, reg_tokens=4, no_embed_class=True)
        ),
        HALF,
    ),
    "lunit-vits16": (lambda: whole(vit(16, 6)), LUNIT),
    "lunit-vits8": (lambda: whole(vit(8, 6)), LUNIT),
    "lunit-bt": (resnet, LUNIT),
    "lunit-mocov2": (resnet, LUNIT),
    "lunit-swav": (resnet, LUNIT),
    "hibou-b": (hibou, HIBOU),
    "hibou-l": (hibou, HIBOU),
    "conch": (conch, OPENAI, 512, 448, CUBIC),
    "plip": (plip, OPENAI),
}


def makers_input(colours, size=224, side=224, resampling=None, crop=None):
    """Return tiles, and the input that Pillow makes of them, as in the makers' transforms."""
    tiles, margin = blotches(size, 3), (side - (crop or side)) // 2
    images = [Image.fromarray(tile.transpose(1, 2, 0)).resize((side, side), resampling) for tile in tiles]
    pixels = np.stack(images)[:, margin : side - margin, margin : side - margin] / 255
    return tiles, torch.tensor((pixels - colours[0]) / colours[1]).permute(0, 3, 1, 2).float()


@pytest.fixture
def small(monkeypatch, tmp_path):
    """A function that shrinks a preset, saves the makers' model, and returns its file and its function."""

    def shrink(name):
        architecture = PRESETS[name].architecture
        if architecture.library == "transformers":
            sizes = {"hidden_size": WIDTH, "num_hidden_layers": DEPTH}
        else:
            is_resnet = architecture.name == "resnet50"
            sizes = {"layers": (1, 1, 1, 1)} if is_resnet else {"embed_dim": WIDTH, "depth": DEPTH}
        architecture = replace(architecture, arguments=architecture.arguments | sizes)
        monkeypatch.setitem(PRESETS, name, replace(PRESETS[name], architecture=architecture))
        torch.manual_seed(0)
        model, encode = RECIPES[name][0]()
        # Freshly built layers are too close to doing nothing for a wrong recipe to show.
        for weights in model.eval().requires_grad_(False).parameters():
            spread = 0.5 if weights.ndim < 2 else weights[0].numel() ** -0.5
            weights.add_(spread * torch.randn_like(weights))
        (folder := tmp_path / "saved").mkdir(exist_ok=True)
        if architecture.library == "timm":
            torch.save(model.state_dict(), folder / "pytorch_model.bin")
            return folder / "pytorch_model.bin", encode
        model.save_pretrained(folder)
        if name.startswith("hibou"):  # Its config names the plain DINOv2, and code of its own.
            own = {"model_type": "dinov2", "auto_map": {"AutoModel": "own.Model"}}
            (folder / "config.json").write_text(json.dumps(model.config.to_dict() | own))
        return folder / "model.safetensors", encode

    return shrink


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_follows_its_makers_recipe(small, name):
    (file, encode), (tiles, images) = small(name), makers_input(*RECIPES[name][1:])
    features, expected = stainops.load_encoder(name, weights=file, precision="float32")(tiles), encode(images)
    require_equal(features, expected)
    if tiles.shape == images.shape:  # Without resizing, even the registers in a mean would show.
        np.testing.assert_allclose(features, expected, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_its_published_size(name):
    """For CONCH, this is its ViT-B without the pooling."""
    from stainops.features.encoders.loading import build_with_timm

    architecture = PRESETS[name].architecture
    library = import_timm() if architecture.library == "timm" else pytest.importorskip("transformers")
    with torch.device("meta"):
        if architecture.library == "timm":
            width = (model := build_with_timm(architecture)).num_features
        else:
            kind, sizes = getattr(library, architecture.name), architecture.arguments
            sizes = {"vision_config": sizes} if name == "plip" else sizes | {"num_attention_heads": 8}
            model = kind(config := kind.config_class(**sizes))
            width = config.projection_dim if name == "plip" else config.hidden_size
    millions, length = PUBLISHED[name]
    assert sum(weights.numel() for weights in model.parameters()) / 1e6 == pytest.approx(millions, rel=0.01)
    assert width * (2 if PRESETS[name].pooling == "class token and mean" else 1) == length


@pytest.mark.parametrize("name", ["virchow2", "hibou-b", "conch", "plip", "lunit-bt"])
def test_each_kind_of_model_keeps_its_features_in_the_default_precision(small, name):
    (file, encode), (tiles, images) = small(name), makers_input(*RECIPES[name][1:])
    assert least_cosine(stainops.load_encoder(name, weights=file)(tiles), encode(images).numpy()) > 0.999


def test_a_hub_name_or_its_folder_in_the_cache_leads_to_the_preset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for text in ("virchow2", "Virchow2", "paige-ai/Virchow2", "hf-hub:paige-ai/virchow2"):
        assert find_encoder(text) == Hub("paige-ai/Virchow2", None, PRESETS["virchow2"])
    assert find_encoder("hf_hub:MahmoodLab/uni@v1") == Hub("MahmoodLab/UNI", "v1", PRESETS["uni"])
    for folder in ("models--owkin--phikon/snapshots/abc123", "phikon"):
        Path(folder).mkdir(parents=True)
    assert find_encoder("models--owkin--phikon/snapshots/abc123").preset == PRESETS["phikon"]
    assert find_encoder("./phikon").preset is None
    with pytest.raises(SetupError, match="both a preset and a folder"):
        find_encoder("phikon")
    with pytest.raises(SetupError, match="--weights goes with the name of a preset"):
        find_encoder("facebook/dinov2-small", "phikon")


def test_a_preset_from_the_hub_is_loaded_again_from_its_record_or_from_a_copy(small, tmp_path, monkeypatch):
    from stainops.features.encoders.networks import Network

    (file, encode), (tiles, images) = small("h0-mini"), makers_input(OPTIMUS)
    repository, commit = tmp_path / "hub/models--bioptimus--H0-mini", "a" * 40
    shutil.copytree(file.parent, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    pinned = find_encoder("bioptimus/H0-mini").pin(None)
    record = pinned.record(Network(pinned, "float32")(tiles).usage)
    assert (record.preset, record.revision, record.pooling) == ("h0-mini", commit, "class token")
    for weights in (None, file):
        require_equal(stainops.load_encoder(record, weights=weights)(tiles), encode(images))


def test_a_preset_takes_no_other_models_weights(small, tmp_path):
    file, _ = small("uni")
    state = torch.load(file)
    others = {
        "lacks the weights 'norm.bias'": {key: state[key] for key in state if key != "norm.bias"},
        "no use for 'reg_token'": state | {"reg_token": torch.zeros(1)},
        "another shape of 'pos_embed'": state | {"pos_embed": torch.zeros(1, 257, WIDTH)},
        "not a whole file of plain weights": torch.nn.Identity(),
    }
    for message, content in others.items():
        torch.save(content, file)
        with pytest.raises(SetupError, match=message):
            stainops.load_encoder("uni", weights=file.parent)
    with pytest.raises(SetupError, match="not a local file or folder"):
        stainops.load_encoder("uni", weights=tmp_path / "absent")

    file, _ = small("phikon-v2")
    with pytest.raises(SetupError, match="hidden_size 48, not 1536"):
        stainops.load_encoder("midnight", weights=file)
    (file.parent / "config.json").unlink()
    with pytest.raises(SetupError, match=r"needs its config\.json"):
        stainops.load_encoder("phikon-v2", weights=file)


def test_kaikos_own_file_has_the_names_of_dinov2(small):
    (file, encode), (tiles, images) = small("kaiko-vitl14"), makers_input(HALF)
    state, place = torch.load(file), torch.randn(1, 1, WIDTH)
    state |= {"register_tokens": state.pop("reg_token"), "mask_token": torch.zeros(1, WIDTH)}
    state |= {"cls_token": state["cls_token"] - place, "pos_embed": torch.cat([place, state["pos_embed"]], 1)}
    torch.save(state, file)
    require_equal(
        stainops.load_encoder("kaiko-vitl14", weights=file, precision="float32")(tiles), encode(images)
    )


@pytest.mark.parametrize(
    ("name", "size", "mpp", "cure"),
    [
        ("virchow", 224, 0.46, None),
        ("virchow2", 224, 0.25, None),
        ("uni", 256, [0.49, 0.5], None),
        ("plip", 224, 3.0, None),
        ("virchow", 256, 0.25, "--size 224 --mpp 0.5`"),
        ("virchow", 224, [0.25, 0.5], "--size 224 --mpp 0.5`"),
        ("virchow2", 256, 0.25, "--size 224 --mpp 0.25`"),
        ("virchow", 256, None, "--size 224`"),
    ],
)
def test_a_preset_asks_for_its_own_tiles(name, size, mpp, cure):
    if cure:
        with pytest.raises(SetupError, match=re.escape(f"`stainops tiles 'my out' {cure}")):
            require_tiling(find_encoder(name), size, mpp, dest="my out")
    with collect_notices() as notices:
        require_tiling(find_encoder(name), size, mpp, any_tiles=True)
    assert bool(notices) == bool(cure)


def test_the_command_that_is_advised_gives_tiles_that_the_preset_takes(dest, small):
    options = {"weights": small("lunit-vits16")[0], "engine": "inline", "sample": 16}
    with pytest.raises(SetupError, match="the index has 64 px at 1") as refusal:
        stainops.audit(dest, "lunit-vits16", **options)
    assert "the index has 64 px" in stainops.audit(dest, "lunit-vits16", any_tiles=True, **options).notices[0]
    command = shlex.split(str(refusal.value).split("`")[1])
    assert CliRunner().invoke(app, [*command[1:], "--min-tissue=0"]).exit_code == 0
    record = stainops.audit(dest, "lunit-vits16", **options).encoder_record
    assert (record.preset, record.name, record.side) == ("lunit-vits16", "pytorch_model.bin", 224)


@pytest.mark.slow
def test_a_folder_refuses_another_preset_of_the_same_weights(dest, small):
    small("virchow-cls")
    options = {"weights": small("virchow")[0], "name": "mine", "any_tiles": True, "engine": "inline"}
    assert stainops.embed(dest, "virchow", **options).written
    with pytest.raises(SetupError, match="the preset virchow, not virchow-cls"):
        stainops.embed(dest, "virchow-cls", **options)


def test_the_manual_lists_every_preset():
    manual = (Path(__file__).parents[2] / "docs/encoders.md").read_text().partition("## Presets")[2]
    for preset in PRESETS.values():
        assert preset.licence in next(
            row for row in manual.splitlines() if re.match(rf"\| [^|]*`{preset.name}`", row)
        )
