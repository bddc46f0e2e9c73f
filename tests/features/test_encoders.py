import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import h5py
import numpy as np
import pytest

import stainops
from stainops import TileDataset, write_tiles
from stainops.errors import SetupError
from stainops.features.encoders.finding import Factory, Folder, Hub, find_encoder
from tests.support.commands import stainops as command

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
# timm imports torchvision, but calls none of its compiled operators. Those load only beside the torch
# that they were built for, and without them torchvision imports only if these two are declared.
TIMM = """
import sys, numpy, torch, stainops
for name in ("nms", "qnms"):
    torch.library.define(f"torchvision::{name}", "(Tensor boxes, Tensor scores, float overlap) -> Tensor")
import timm
stainops.embed(sys.argv[1], "resnet18", engine="inline", name="set")
model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
facts = timm.data.resolve_model_data_config(model)
mean, sd = (torch.tensor(facts[name])[:, None, None] for name in ("mean", "std"))
tiles = torch.stack([torch.tensor(image) for image, _ in stainops.TileDataset(sys.argv[1])])
numpy.save(sys.argv[2], model((tiles / 255 - mean) / sd).detach())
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
    stainops.embed(dest, encoder, engine="inline", name="set", **options)
    return stored(dest)


def inputs(torch, dest, mean=MEAN, sd=SD):
    images = np.stack([image for image, _ in TileDataset(dest)]).transpose(0, 2, 3, 1)
    return torch.tensor((images / 255 - mean) / sd).permute(0, 3, 1, 2).float()


def saved(model, folder):
    model.eval().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": SD}))
    return folder


def require_equal(features, expected):
    """Also without what all tiles have in common, which alone would give a high cosine."""
    expected = np.asarray(expected)
    for first, second in ((features, expected), (features - features.mean(0), expected - expected.mean(0))):
        lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        assert ((first * second).sum(1) / lengths).min() > 0.999


def test_what_a_name_means(torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "owner/mine").mkdir(parents=True)
    assert find_encoder("owner/mine") == Folder(str(tmp_path / "owner/mine"))
    assert find_encoder("hf-hub:owner/model@v2") == Hub("owner/model", "v2")
    assert find_encoder("resnet18.a1_in1k") == Hub("timm/resnet18.a1_in1k")
    assert find_encoder("lab.models:uni") == Factory("lab.models:uni", str(tmp_path))
    assert find_encoder("owner/models.py:uni") == Factory("models:uni", str(tmp_path / "owner"))


@pytest.mark.parametrize(
    ("encoder", "message"),
    [
        ("absent:model", "No module named 'absent'"),
        ("encoders:absent", "has no attribute 'absent'"),
        ("encoders:nothing", "must return a torch module, not NoneType"),
        ("encoders:unpooled", r"one vector a tile, not \(1, 3, 64, 64\)"),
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

    write_tiles(dest, size=8, stride=64)
    with pytest.raises(SetupError, match="cannot take tiles of 8 px"):
        embedded(dest, tmp_path / "model")
    torch.nn.init.normal_(model.layernorm.weight)
    with pytest.raises(SetupError, match="at revision"):
        embedded(dest, saved(model, tmp_path / "model"))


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


def test_missing_weights_are_never_made_up(dest, transformers, tmp_path):
    config = transformers.Dinov2Config(image_size=28, patch_size=14, **SMALL)
    folder = saved(transformers.Dinov2Model(config), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"num_hidden_layers": 2}))
    with pytest.raises(SetupError, match="lacks the weights"):
        embedded(dest, folder)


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


@pytest.mark.slow
def test_the_features_of_a_timm_model_are_its_own(dest, pretrained, tmp_path):
    if not (packages := os.environ.get("STAINOPS_TEST_TIMM")):
        pytest.skip("needs a folder with timm and torchvision: set STAINOPS_TEST_TIMM")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*sys.path, packages])}
    subprocess.run([sys.executable, "-c", TIMM, dest, tmp_path / "own.npy"], env=environment, check=True)
    require_equal(stored(dest), np.load(tmp_path / "own.npy"))
