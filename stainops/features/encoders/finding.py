"""Resolving an encoder's name to one exact set of weights, which any worker can find again.

`find_encoder` parses the name into a `Hub`, a `Folder` or a `Factory`. Each is a small value that can be sent
to workers. Its method `pin` returns a copy with the revision filled in, and its method `path` or `model` then
gives the weights of exactly that revision. `loading` builds the model, and `networks` runs it.
"""

import hashlib
import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, ValidationError

from stainops.errors import SetupError
from stainops.features.encoders.presets import Preset, find_preset
from stainops.models import Options, describe_invalid
from stainops.tiles.bags.encoder_record import Channels, EncoderRecord, Pooling, Precision

_FUNCTION = re.compile(r"([\w.]+|.+\.py):(\w+)")
_HUB_PREFIX = re.compile(r"^hf[-_]hub:")  # timm's model cards put this before a name.
_SNAPSHOT = re.compile(r".*/models--([^/]+)--([^/]+)/snapshots/\w+")  # This is a folder in the hub's cache.
_COMMENT = re.compile(r"(?m)^\s*#.*")
_CONFIG_FILES = ["*.json", "*.py"]
_WEIGHT_FILES = ["*.safetensors", "*.bin", "*.pth", "*.torch"]  # The earlier kinds are preferred.
_USUAL_WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin"]
_function_imports: dict[str, list[str]] = {}  # the last function's folder, and the modules that it gave

_Share = Annotated[float, Field(ge=0, le=1)]
_Spread = Annotated[float, Field(gt=0, le=1)]


class Usage(NamedTuple):
    """How a model is run on tiles of one size. The fields are those of an `EncoderRecord`."""

    mean: Channels
    sd: Channels
    side: int
    pooling: Pooling
    precision: Precision


class EncoderOutput(NamedTuple):
    """An encoder's result for one batch of tiles."""

    features: NDArray[np.float32]
    """The (n, d) features, a row for each tile."""
    usage: Usage
    notices: list[str]
    """The warnings about the model to show to the user."""


class StatedInput(Options):
    """What a user's function says about the input of its model. The mean and SD are for pixels up to 1."""

    mean: tuple[_Share, _Share, _Share]
    sd: tuple[_Spread, _Spread, _Spread]
    size: int | None = Field(None, ge=1)


def require_extra(*modules: str) -> None:
    """Raise if any of these modules, which come with the extra `embed`, is not installed."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(f"this needs {' and '.join(missing)}; install the extra `stainops[embed]`")


@contextmanager
def as_setup_error(what: str) -> Iterator[None]:
    """Turn any exception into a SetupError that starts with `what`. A model's code may raise anything."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"{what}: {type(error).__name__}: {cause}") from error


@dataclass(frozen=True)
class Hub:
    """An encoder in a repository of the Hugging Face Hub. Its revision is a commit."""

    name: str
    revision: str | None = None
    preset: Preset | None = None

    @property
    def short_name(self) -> str:
        return self.preset.name if self.preset else self.name.rpartition("/")[2]

    def pin(self, earlier: str | None) -> Self:
        """Return a copy that is fixed to a commit: the one given, else `earlier`, else the latest."""
        return replace(self, revision=replace(self, revision=self.revision or earlier).path().name)

    def record(self, usage: Usage) -> EncoderRecord:
        return _record(self, usage, name=self.name, source="hub", digest=_digest(self.path(), self.preset))

    def path(self) -> Path:
        """Return the model's folder in Hugging Face's cache, downloading any files that are missing."""
        require_extra("huggingface_hub")
        from huggingface_hub import errors, snapshot_download

        try:
            for weights in _WEIGHT_FILES:
                wanted = [*_CONFIG_FILES, weights]
                folder = Path(snapshot_download(self.name, revision=self.revision, allow_patterns=wanted))
                if _files(folder, [weights]):
                    break
        except errors.GatedRepoError:
            raise SetupError(
                f"{self.name} is gated: ask for access at https://huggingface.co/{self.name}, "
                "then set HF_TOKEN or run `hf auth login`, on every node"
            ) from None
        except errors.RevisionNotFoundError:
            raise SetupError(f"{self.name} has no revision {self.revision}") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise SetupError(
                f"{self.name} is neither a folder nor a model on Hugging Face; if it is private, set HF_TOKEN"
            ) from None
        except OSError as error:
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            cure = "; without a network, give a copy as --weights" if self.preset else ""
            raise SetupError(
                f"{self.name} is not a folder, and cannot be fetched from Hugging Face: {cause}{cure}"
            ) from None
        return folder


@dataclass(frozen=True)
class Folder:
    """An encoder in a local folder, or a preset's local weights. Its revision is a digest of the files."""

    name: str
    """The path of the folder. For a preset, it may be that of a file of weights."""
    revision: str | None = None
    preset: Preset | None = None

    @property
    def short_name(self) -> str:
        return self.preset.name if self.preset else Path(self.name).name

    def pin(self, earlier: str | None) -> Self:
        return replace(self, revision=_digest(Path(self.name), self.preset))

    def record(self, usage: Usage) -> EncoderRecord:
        return _record(self, usage, name=Path(self.name).name, source="files", digest=self.revision)

    def path(self) -> Path:
        """Return the path, or raise if its files are not those of the pinned revision."""
        _check_revision(self, _digest(Path(self.name), self.preset))
        return Path(self.name)


@dataclass(frozen=True)
class Factory:
    """An encoder that a user's module:function returns. Its revision is a digest of code and weights."""

    name: str
    import_path: str
    """The folder from which the module is imported, unless it is installed."""
    is_file: bool = False
    """Whether the user named the module's file, so that no other module of that name will do."""
    revision: str | None = None
    preset: None = None

    @property
    def short_name(self) -> str:
        return self.name.partition(":")[2]

    def pin(self, earlier: str | None) -> Self:
        return replace(self, revision=self._build()[2])

    def record(self, usage: Usage) -> EncoderRecord:
        return _record(self, usage, name=self.name, source="function", digest=self.revision)

    def model(self) -> tuple[Any, StatedInput | None]:
        """Return the model and any input that is stated, or raise if it is not the pinned revision."""
        model, stated, revision = self._build()
        _check_revision(self, revision)
        return model, stated

    def _build(self) -> tuple[Any, StatedInput | None, str]:
        """Call the function, and return what it gives and the digest. Comments and spacing do not count."""
        import torch

        with (
            as_setup_error(f"cannot load the encoder {self.name}"),
            torch.random.fork_rng(devices=[]),
            self._imported() as module,
        ):
            torch.default_generator.manual_seed(0)  # Every worker must draw the same random weights.
            model, stated = self._parse(getattr(module, self.short_name)())
            code = _COMMENT.sub("", inspect.getsource(module)) + (stated.model_dump_json() if stated else "")
            digest = hashlib.sha256(" ".join(code.split()).encode())
            for tensor in model.state_dict().values() if isinstance(model, torch.nn.Module) else ():
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return model, stated, digest.hexdigest()[:40]

    def _parse(self, result: Any) -> tuple[Any, StatedInput | None]:
        model, stated = result, None
        if isinstance(result, dict):
            model = (values := dict(result)).pop("model", None)
            try:
                stated = StatedInput(**values)
            except ValidationError as error:
                raise SetupError(f"{self.name} misstates its input: {describe_invalid(error)}") from None
        if not callable(model):
            raise SetupError(f"{self.name} must return a torch module, not {type(model).__name__}")
        return model, stated

    @contextmanager
    def _imported(self) -> Iterator[ModuleType]:
        """Import the module, and let it import its neighbours.

        Python keeps modules by name alone. So those that came from the last function's folder are dropped
        first, or v2/model.py would get the code of v1/model.py or of v1/layers.py.
        """
        for folder, names in _function_imports.items():
            for name in [name for name in sys.modules if name.partition(".")[0] in names]:
                del sys.modules[name]
            if folder in sys.path:
                sys.path.remove(folder)
        _function_imports.clear()
        folder, name, before = self.import_path, self.name.partition(":")[0], set(sys.modules)
        sys.path.insert(0 if self.is_file else len(sys.path), folder)
        importlib.invalidate_caches()
        try:
            yield _run_file(Path(folder, f"{name}.py")) if self.is_file else importlib.import_module(name)
        finally:
            # The folder stays on the path, at the end, for a model that imports only when it is called.
            if self.is_file:
                sys.path.append(sys.path.pop(sys.path.index(folder)))
            new = {name: sys.modules[name] for name in sys.modules.keys() - before if "." not in name}
            _function_imports[folder] = [name for name in new if _lies_in(new[name], Path(folder))]


Encoder = Hub | Folder | Factory


def find_encoder(text: str, weights: str | None = None) -> Encoder:
    """Return the encoder that --encoder and --weights name. Nothing is fetched or run until it is pinned."""
    require_extra("torch")
    name = _HUB_PREFIX.sub("", text)
    repository, _, revision = name.partition("@")
    preset, path = find_preset(repository), Path(text).expanduser()
    if weights is not None:
        if not preset or revision:
            raise SetupError(
                f"--weights goes with the name of a preset, such as uni2-h, and not with {text}; "
                "give another model's folder as --encoder"
            )
        return local_weights(weights, preset)
    if path.is_dir():
        if preset:
            raise SetupError(
                f"{text} is both a preset and a folder; add `--weights {text}` to load the preset from it, "
                f"or give ./{text} for another model, or hf-hub:{preset.hub_name} to download it"
            )
        snapshot = _SNAPSHOT.fullmatch(path.resolve().as_posix())
        return Folder(
            str(path.resolve()), preset=find_preset("/".join(snapshot.groups())) if snapshot else None
        )
    if preset:
        return Hub(preset.hub_name, revision or None, preset)
    if match := _FUNCTION.fullmatch(name):
        if (file := Path(match[1]).expanduser().resolve()).suffix == ".py":
            return Factory(f"{file.stem}:{match[2]}", str(file.parent), is_file=True)
        return Factory(name, str(Path.cwd()))
    if path.exists() or "://" in name or name.startswith(("/", ".", "~")):
        raise SetupError(
            f"{text} is not a local folder; give one with a config.json and the weights, "
            "or give a preset's file as --weights"
        )
    return Hub(repository if "/" in repository else _repository_in_timm(repository), revision or None)


def other_use_of_weights(encoder: Encoder, recorded_name: str, record: EncoderRecord | None) -> str | None:
    """Describe how an encoder differs from a recorded one of the same revision, or return None.

    Two presets may pool one set of weights differently, and so may two functions of one module.
    """
    if isinstance(encoder, Factory) and (function := recorded_name.rpartition(":")[2]) != encoder.short_name:
        return f"the function {function}, not {encoder.short_name}"
    if record and record.preset != (preset := encoder.preset and encoder.preset.name):
        return f"the preset {record.preset}, not {preset}"
    return None


def local_weights(text: str, preset: Preset | None) -> Folder:
    """Return the encoder whose weights are in a local folder or, for a preset, in a file."""
    path = Path(text).expanduser().absolute()
    if not text or not (path.exists() if preset else path.is_dir()):
        raise SetupError(f"the weights {text!r} are not a local {'file or ' if preset else ''}folder")
    # A file is not resolved, because in the hub's cache it is a link to a file with no suffix or config.
    return Folder(str(path.resolve() if path.is_dir() else path), preset=preset)


def weights_file(path: Path) -> Path:
    """Return `path` if it is a file, and otherwise the one file of weights in that folder."""
    if not path.is_dir():
        return path
    for pattern in _USUAL_WEIGHT_FILES + _WEIGHT_FILES:
        if len(files := _files(path, [pattern])) > 1:
            raise SetupError(f"{path} holds several files of weights; name one, such as {files[0]}")
        if files:
            return files[0]
    raise SetupError(f"{path} holds no weights ({', '.join(_WEIGHT_FILES)})")


def read_config(folder: Path, file: str) -> dict[str, Any]:
    """Return the content of one of a model's JSON files, or an empty dict if the file is missing."""
    with as_setup_error(f"cannot read {folder / file}"):
        return dict(json.loads((folder / file).read_bytes())) if (folder / file).exists() else {}


def _record(encoder: Encoder, usage: Usage, **origin: Any) -> EncoderRecord:
    preset = encoder.preset.name if encoder.preset else None
    return EncoderRecord(revision=str(encoder.revision), preset=preset, **origin, **usage._asdict())


def _digest(path: Path, preset: Preset | None) -> str:
    """Return a digest of the files that a model is loaded from."""
    if preset:
        files = [file := weights_file(path)]
        if preset.architecture.library == "transformers":
            files += _files(file.parent, ["config.json"])
    else:
        files = _files(path, _CONFIG_FILES + _WEIGHT_FILES)
    digest = hashlib.sha256()
    with as_setup_error(f"cannot read {path}"):
        for file in files:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:40]


def _run_file(file: Path) -> ModuleType:
    """Import a Python file under a name of its own, which no other module can have taken."""
    name = f"encoder_{hashlib.sha256(bytes(file)).hexdigest()[:16]}"
    spec = spec_from_file_location(name, file)
    assert spec and spec.loader  # noqa: PT018
    sys.modules[name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _lies_in(module: ModuleType, folder: Path) -> bool:
    """Return whether a top-level module or package was found directly in a folder."""
    spec = getattr(module, "__spec__", None)
    places = spec.submodule_search_locations or [spec.origin] if spec else []
    return any(place and Path(place).parent == folder for place in places)


def _check_revision(encoder: Encoder, revision: str) -> None:
    if revision != encoder.revision:
        raise SetupError(f"{encoder.name} is not the same on every node, or changes each time it is loaded")


def _repository_in_timm(name: str) -> str:
    """Return the Hugging Face repository of a timm name, such as "resnet50" or "resnet50.a1_in1k"."""
    if "." in name:
        return f"timm/{name}"
    require_extra("timm")
    with as_setup_error("cannot import timm"):
        import timm
    if not (found := timm.is_model(name) and timm.get_pretrained_cfg(name)) or not found.hf_hub_id:
        raise SetupError(f"{name} is not a preset, a folder or a pretrained model of timm; give OWNER/{name}")
    return found.hf_hub_id


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
