import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

import stainops
from stainops import TileDataset, load_encoder, write_tiles
from stainops.errors import SetupError
from stainops.features.encoders.finding import Factory, Folder, Hub, find_encoder
from stainops.tiles.bags.encoder_record import EncoderRecord
from tests.support.commands import stainops as command
from tests.support.encoders import blotches, import_timm, least_cosine, require_equal

MEAN, SD = [0.7, 0.5, 0.6], [0.2, 0.3, 0.1]
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
OWN_CODE = """
import pathlib, torch, transformers

pathlib.Path("ran").touch()

class Config(transformers.PretrainedConfig):
    model_type = "own"

class Model(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.post_init()

    def forward(self, images):
        return self.gain * images.mean((2, 3))
"""
STATING = """
import torch

def means():
    return {"model": lambda x: torch.cat([x.mean((2, 3)), x[:, 0, 0] * 0], 1), **%r}
"""
TIMM_FUNCTIONS = """
import timm

def bare():
    return timm.create_model("resnet10t", num_classes=0)

def with_its_config():
    return timm.create_model("local-dir:model", pretrained=True, num_classes=0)
"""
PRECISE_OR_NOT = """
import torch

def sturdy():
    return torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(4), torch.nn.Flatten(), torch.nn.Linear(48, 32))

class Difference(torch.nn.Module):
    def forward(self, images):
        return torch.nn.functional.linear(images.mean((2, 3)) + 100, torch.eye(3)).float() - 100
"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def transformers(torch):
    return pytest.importorskip("transformers")


@pytest.fixture
def pretrained(torch):
    if not os.environ.get("STAINOPS_TEST_MODELS"):
        pytest.skip("needs pretrained models in Hugging Face's cache: set STAINOPS_TEST_MODELS")


def stored(dest):
    return np.concatenate([h5py.File(p)["features"][:] for p in sorted(dest.glob("features/set/*/*.h5"))])


def embedded(dest, encoder, **options):
    stainops.embed(dest, encoder, engine="inline", name="set", **{"precision": "float32"} | options)
    return stored(dest)


def inputs(torch, dest, mean=MEAN, sd=SD):
    return processed(torch, np.stack([image for image, _ in TileDataset(dest)]), mean, sd)


def saved(model, folder):
    model.eval().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": SD}))
    return folder


def processed(torch, tiles, mean=MEAN, sd=SD):
    return torch.tensor((tiles.transpose(0, 2, 3, 1) / 255 - mean) / sd).permute(0, 3, 1, 2).float()


def record_of(encoder, size=32, precision="float32", **options):
    """The record that `embed` would make, and the notices."""
    from stainops.features.encoders.networks import Network

    pinned = find_encoder(str(encoder), **options).pin(None)
    output = Network(pinned, precision)(blotches(size))
    return pinned.record(output.usage), output.notices


def saved_by_timm(model, folder, name, arguments, classes=0):
    from safetensors.torch import save_file

    stated = {"input_size": [3, 32, 32], "mean": MEAN, "std": SD, "num_classes": classes}
    folder.mkdir(exist_ok=True)
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": stated}
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.eval().state_dict(), folder / "model.safetensors")
    return folder


def test_what_a_name_means(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/mine").mkdir(parents=True)
    assert find_encoder("owner/mine") == Folder(str(tmp_path / "owner/mine"))
    assert find_encoder("hf-hub:owner/model@v2") == Hub("owner/model", "v2")
    assert find_encoder("resnet18.a1_in1k") == Hub("timm/resnet18.a1_in1k")
    assert find_encoder("lab.models:uni") == Factory("lab.models:uni", str(tmp_path))
    assert find_encoder("owner/models.py:uni") == Factory("models:uni", str(tmp_path / "owner"), True)


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("absent:model", "No module named 'absent'"),
        ("encoders:absent", "has no attribute 'absent'"),
        ("encoders:nothing", "must return a torch module, not NoneType"),
        ("encoders:unpooled", r"one vector a tile, not \(4, 3, 64, 64\)"),
        ("encoders:undefined", "not finite"),
        ("./absent", "not a local folder"),
        ("dest", "has no config.json"),
    ],
)
def test_an_encoder_that_cannot_work_is_explained(dest, encoders, encoder, message):
    with pytest.raises(SetupError, match=message):
        embedded(dest, encoder)
    assert not (dest / "features").exists()


@pytest.mark.parametrize("function", [stainops.embed, stainops.audit])
def test_without_torch_the_extra_is_named(dest, monkeypatch, function):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(SetupError, match=r"needs torch; install the extra .stainops\[embed\]"):
        function(dest, "facebook/dinov2-small")


def test_a_gated_model_says_how_to_get_it(dest, torch, tmp_path):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

        do_HEAD = do_GET  # noqa: N815

    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        own = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_TOKEN": ""}
        ended = command("embed", dest, "--encoder=lab/gated", status=2, env=own | {"HF_HUB_OFFLINE": "0"})
        hub.shutdown()
    assert ended.stderr.startswith("error: lab/gated is gated: ask for access")


def test_a_saved_model_gets_tiles_at_their_own_size_with_its_own_mean(dest, torch, transformers, tmp_path):
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=28, patch_size=14, **SMALL))
    features = embedded(dest, saved(model, tmp_path / "model"))
    require_equal(features, model(inputs(torch, dest)).pooler_output.detach())

    torch.nn.init.normal_(model.layernorm.weight)
    with pytest.raises(SetupError, match="at revision"):
        embedded(dest, saved(model, tmp_path / "model"))
    write_tiles(dest, size=8, stride=64)
    with pytest.raises(SetupError, match="cannot take tiles of 8 px"):
        stainops.embed(dest, tmp_path / "model", engine="inline", name="tiny")


def test_a_classifier_of_one_size_gets_that_size_and_no_random_pooler(
    dest, torch, transformers, tmp_path, caplog
):
    model = transformers.ViTForImageClassification(
        transformers.ViTConfig(image_size=32, patch_size=8, **SMALL)
    )
    features = embedded(dest, saved(model, tmp_path / "model"))
    halved = torch.nn.functional.interpolate(inputs(torch, dest), 32, mode="bicubic", antialias=True)
    require_equal(features, model.vit(halved).last_hidden_state[:, 0].detach())
    assert "takes only 32 px, so tiles of 64 px are resized" in caplog.text


@pytest.mark.parametrize("kind", ["Dinov2Model", "Dinov2ForImageClassification"])
@pytest.mark.parametrize(("depth", "message"), [(3, "lacks the weights"), (1, "has no use for")])
def test_weights_are_never_made_up_or_dropped(transformers, tmp_path, kind, depth, message):
    config = transformers.Dinov2Config(image_size=28, patch_size=14, **SMALL | {"num_hidden_layers": 2})
    folder = saved(getattr(transformers, kind)(config), tmp_path / "model")
    stated = json.loads((folder / "config.json").read_text())
    unneeded = dict.fromkeys(["out_features", "out_indices"])
    (folder / "config.json").write_text(json.dumps(stated | unneeded | {"num_hidden_layers": depth}))
    with pytest.raises(SetupError, match=message):
        load_encoder(folder)


def test_the_untrained_pooler_of_a_vit_is_not_used(torch, transformers, tmp_path):
    model = transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **SMALL))
    features = load_encoder(saved(model, tmp_path), precision="float32")(tiles := blotches(32))
    require_equal(features, model(processed(torch, tiles)).last_hidden_state[:, 0].detach())


def test_clip_gives_its_projected_features(torch, transformers, tmp_path):
    vision = SMALL | {"image_size": 32, "patch_size": 8, "projection_dim": 6}
    whole = transformers.CLIPModel(
        transformers.CLIPConfig(vision_config=vision, text_config=SMALL, projection_dim=6)
    )
    half = transformers.CLIPVisionModelWithProjection(transformers.CLIPVisionConfig(**vision))
    for name, model in {"whole": whole, "half": half}.items():
        features = load_encoder(saved(model, tmp_path / name), precision="float32")(tiles := blotches(32))
        pooled = model.vision_model(processed(torch, tiles)).pooler_output
        require_equal(features, model.visual_projection(pooled).detach())


def test_a_mean_is_never_assumed(transformers, tmp_path):
    saved(transformers.Dinov2Model(transformers.Dinov2Config(**SMALL)), tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    with pytest.raises(SetupError, match=r"does not state its mean and SD.*--encoder PRESET"):
        load_encoder(tmp_path)


def test_a_known_type_with_code_of_its_own_is_not_loaded_as_the_plain_model(transformers, tmp_path):
    config = transformers.Dinov2WithRegistersConfig(image_size=28, patch_size=14, **SMALL)
    saved(transformers.Dinov2WithRegistersModel(config), tmp_path)
    plain = config.to_dict() | {"model_type": "dinov2", "architectures": ["Dinov2ModelWithRegisters"]}
    own = {"auto_map": {"AutoModel": "own.Dinov2ModelWithRegisters"}}
    for stated, message in ((plain | own, "--trust-remote-code"), (plain, r"no use for .*register_tokens")):
        (tmp_path / "config.json").write_text(json.dumps(stated))
        with pytest.raises(SetupError, match=message):
            load_encoder(tmp_path)


@pytest.mark.parametrize("classes", [0, 5])
def test_a_timm_folder_loses_only_its_classifier(torch, tmp_path, classes):
    timm, name = import_timm(), "vit_tiny_patch16_224"
    small = {"img_size": 32, "embed_dim": 24, "depth": 2}
    model = timm.create_model(name, num_classes=classes, **small)
    encode = load_encoder(saved_by_timm(model, tmp_path, name, small, classes), precision="float32")
    tokens = model.forward_features(processed(torch, tiles := blotches(32)))
    require_equal(encode(tiles), tokens[:, 0].detach())

    gated = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
    others = {"lacks the weights": {"depth": 1}, "no use for": {"init_values": 1}, "another shape": gated}
    for message, other in others.items():
        model = timm.create_model(name, num_classes=classes, **small | other)
        with pytest.raises(SetupError, match=f"{message}.*--encoder PRESET --weights PATH.*module:function"):
            load_encoder(saved_by_timm(model, tmp_path, name, small, classes))


def test_a_functions_timm_model_gets_no_mean_but_that_of_its_own_config(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = import_timm().create_model("resnet10t", num_classes=0)
    saved_by_timm(model, tmp_path / "model", "resnet10t", {})
    Path("mine.py").write_text(TIMM_FUNCTIONS)
    with pytest.raises(SetupError, match="state them by returning"):
        load_encoder("mine.py:bare")
    features = load_encoder("mine.py:with_its_config", precision="float32")(tiles := blotches(32))
    require_equal(features, model(processed(torch, tiles)).detach())


def test_a_function_states_its_input(torch, tmp_path):
    (file := tmp_path / "mine.py").write_text(STATING % {"mean": MEAN, "sd": SD, "size": 16})
    features = load_encoder(f"{file}:means")(tiles := blotches(32))
    assert features.shape == (4, 3 + 16)
    np.testing.assert_allclose(features[:, :3], processed(torch, tiles).mean((2, 3)), atol=0.02)
    record, _ = record_of(f"{file}:means")
    assert str(record).endswith("16 px, mean 0.7 0.5 0.6, SD 0.2 0.3 0.1, model's output, float32")


@pytest.mark.parametrize(
    "stated", [{"mean": MEAN}, {"mean": MEAN, "std": SD}, {"mean": [124, 116, 104], "sd": SD}]
)
def test_a_misstated_input_is_refused(torch, tmp_path, stated):
    (file := tmp_path / "mine.py").write_text(STATING % stated)
    with pytest.raises(SetupError, match="misstates its input"):
        load_encoder(f"{file}:means")


def test_files_of_one_name_are_told_apart_and_so_are_their_neighbours(torch, tmp_path):
    code = "from gains import GAIN\ndef f():\n    return lambda x: x.mean((2, 3)) * GAIN + %d"
    for number in (1, 2):
        (folder := tmp_path / f"v{number}").mkdir()
        (folder / "gains.py").write_text(f"GAIN = {10 * number}")
        (folder / "model.py").write_text(code % number)
    encoders = [load_encoder(f"{tmp_path}/v{number}/model.py:f") for number in (1, 2, 1)]
    assert [encode(np.full((1, 3, 8, 8), 255, np.uint8))[0, 0] for encode in encoders] == [11, 22, 11]


def test_16_bits_are_used_only_where_they_keep_the_features(torch, encoders):
    tiles, flags = blotches(32), Path("/proc/cpuinfo")
    if torch.cuda.is_available() or not flags.exists():
        pytest.skip("needs a CPU whose flags can be read, and no GPU")
    Path("mine.py").write_text(PRECISE_OR_NOT)
    is_native = "_bf16" in flags.read_text()
    assert record_of("mine.py:sturdy", precision="auto")[0].precision == ("float32", "bfloat16")[is_native]
    exact, fast = (load_encoder("mine.py:sturdy", precision=p)(tiles) for p in ("float32", "bfloat16"))
    assert fast.dtype == np.float32
    assert (exact != fast).any()
    assert least_cosine(exact, fast) > 0.999

    assert record_of("mine.py:Difference", precision="auto")[0].precision == "float32"
    record, notices = record_of("mine.py:Difference", precision="bfloat16")
    assert record.precision == "bfloat16"
    assert "keeps a cosine of only" in notices[0]


def test_a_record_loads_its_own_weights_and_no_others(torch, transformers, tmp_path):
    config, tiles = transformers.Dinov2Config(image_size=28, patch_size=14, **SMALL), blotches(32)
    folder, other = (saved(transformers.Dinov2Model(config), tmp_path / name) for name in ("mine", "other"))
    expected, text = load_encoder(folder, precision="float32")(tiles), record_of(folder)[0].model_dump_json()
    assert tmp_path.name not in text
    record, moved = EncoderRecord.model_validate_json(text), folder.rename(tmp_path / "moved")
    for holder in (record, SimpleNamespace(encoder=record)):
        np.testing.assert_array_equal(load_encoder(holder, weights=moved)(tiles), expected)
    with pytest.raises(SetupError, match="give its path again"):
        load_encoder(record)
    with pytest.raises(SetupError, match="not the encoder that was recorded"):
        load_encoder(record, weights=other)
    with pytest.raises(SetupError, match="recorded with the side 32, not 56"):
        load_encoder(record, weights=moved)(blotches(56))
    with pytest.raises(SetupError, match="carries no encoder"):
        load_encoder(SimpleNamespace(encoder=None))


def test_a_record_never_chooses_the_function_to_run(encoders):
    record, _ = record_of(f"{encoders}:tiny")
    assert record.name == "encoders:tiny"
    with pytest.raises(SetupError, match="give it again"):
        load_encoder(record)
    with pytest.raises(SetupError, match="not the encoder that was recorded"):
        load_encoder(record, weights="encoders:means")
    assert load_encoder(record, weights="encoders:tiny")(blotches(32)).shape == (4, 12)


def test_a_models_own_code_runs_only_when_trusted(dest, torch, transformers, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (folder := tmp_path / "model").mkdir()
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": SD}))
    torch.save({"gain": torch.tensor([2.0])}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="--trust-remote-code"):
        embedded(dest, folder)
    assert not Path("ran").exists()
    features = embedded(dest, folder, trust_remote_code=True)
    np.testing.assert_allclose(features, 2 * inputs(torch, dest).mean((2, 3)), atol=1e-4)


@pytest.mark.slow
def test_the_features_of_a_pretrained_model_are_its_own(dest, pretrained, torch, transformers):
    from huggingface_hub.constants import HF_HUB_CACHE

    features = embedded(dest, "facebook/dinov2-small")
    model = transformers.AutoModel.from_pretrained("facebook/dinov2-small")
    with torch.no_grad():
        expected = model(inputs(torch, dest, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])).pooler_output
    require_equal(features, expected)
    commit = Path(HF_HUB_CACHE, "models--facebook--dinov2-small/refs/main").read_text()
    assert json.loads((dest / "features/set/features.json").read_text())["revision"] == commit

    tiles = np.stack([image for image, _ in TileDataset(dest)])
    assert least_cosine(load_encoder("facebook/dinov2-small")(tiles), features) > 0.999
    record, _ = record_of("facebook/dinov2-small", size=64)
    for weights in (None, Path(HF_HUB_CACHE, "models--facebook--dinov2-small/snapshots", commit)):
        require_equal(load_encoder(record, weights=weights)(tiles), features)


@pytest.mark.slow
def test_the_features_of_a_timm_model_are_its_own(dest, pretrained, torch):
    timm = import_timm()
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    facts = timm.data.resolve_model_data_config(model)
    require_equal(
        embedded(dest, "resnet18"), model(inputs(torch, dest, facts["mean"], facts["std"])).detach()
    )
