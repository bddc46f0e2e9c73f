"""Resolving an encoder's name to one exact set of weights, which any worker can find again.

`find_encoder` parses the name into a `Hub`, a `Folder` or a `Factory`. Each is a small value that can be sent
to workers. Its method `pinned` returns a copy with the revision filled in, and its method `folder` or `model`
then gives the weights of exactly that revision. `networks` loads and runs them.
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
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from stainops.errors import SetupError

_FUNCTION = re.compile(r"([\w.]+|.+\.py):(\w+)")
_HUB_PREFIX = re.compile(r"^hf[-_]hub:")  # timm's model cards put this before a name.
_COMMENT = re.compile(r"(?m)^\s*#.*")
_CONFIG_FILES = ["*.json", "*.py"]
_WEIGHT_FILES = (["*.safetensors"], ["*.bin", "*.pth"])  # The second kind is a fallback.


class EncoderOutput(NamedTuple):
    """An encoder's result for one batch of tiles."""

    features: NDArray[np.float32]
    """The (n, d) features, a row for each tile."""
    side: int
    """The side in pixels of the images that the model was given, after any resizing."""
    notice: str | None
    """A warning about the model to show to the user, if there is one."""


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

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    def pin(self, earlier: str | None) -> Self:
        """Return a copy that is fixed to a commit: the one given, else `earlier`, else the latest."""
        return replace(self, revision=replace(self, revision=self.revision or earlier).folder().name)

    def folder(self) -> Path:
        """Return the model's folder in Hugging Face's cache, downloading any files that are missing."""
        require_extra("huggingface_hub")
        from huggingface_hub import errors, snapshot_download

        try:
            for weights in _WEIGHT_FILES:
                wanted = _CONFIG_FILES + weights
                folder = Path(snapshot_download(self.name, revision=self.revision, allow_patterns=wanted))
                if _files(folder, weights):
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
            raise SetupError(
                f"{self.name} is not a folder, and cannot be fetched from Hugging Face: {cause}"
            ) from None
        return folder


@dataclass(frozen=True)
class Folder:
    """An encoder in a local folder, saved by transformers or timm. Its revision is a digest of its files."""

    name: str
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    def pin(self, earlier: str | None) -> Self:
        return replace(self, revision=self._digest())

    def folder(self) -> Path:
        """Return the folder, or raise if its files are not those of the pinned revision."""
        _check_revision(self, self._digest())
        return Path(self.name)

    def _digest(self) -> str:
        digest = hashlib.sha256()
        with as_setup_error(f"cannot read {self.name}"):
            for path in _files(Path(self.name), [*_CONFIG_FILES, *_WEIGHT_FILES[0], *_WEIGHT_FILES[1]]):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:40]


@dataclass(frozen=True)
class Factory:
    """An encoder that a user's module:function returns. Its revision is a digest of code and weights."""

    name: str
    import_path: str
    """The folder from which the module is imported, unless it is installed."""
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.partition(":")[2]

    def pin(self, earlier: str | None) -> Self:
        return replace(self, revision=self._build()[1])

    def model(self) -> Any:
        """Build the model, or raise if it is not that of the pinned revision."""
        model, revision = self._build()
        _check_revision(self, revision)
        return model

    def _build(self) -> tuple[Any, str]:
        """Call the function, and return its model and the digest. Comments and spacing do not count."""
        import torch

        if self.import_path not in sys.path:
            sys.path.append(self.import_path)
        with as_setup_error(f"cannot load the encoder {self.name}"), torch.random.fork_rng(devices=[]):
            module = importlib.import_module(self.name.partition(":")[0])
            torch.default_generator.manual_seed(0)  # Every worker must draw the same random weights.
            if not callable(model := getattr(module, self.short_name)()):
                raise SetupError(f"{self.name} must return a torch module, not {type(model).__name__}")
            code = _COMMENT.sub("", inspect.getsource(module))
            digest = hashlib.sha256(" ".join(code.split()).encode())
            for tensor in model.state_dict().values() if isinstance(model, torch.nn.Module) else ():
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return model, digest.hexdigest()[:40]


Encoder = Hub | Folder | Factory


def find_encoder(text: str) -> Encoder:
    """Return the encoder that an --encoder value names. Nothing is downloaded or run until it is pinned."""
    require_extra("torch")
    if (path := Path(text).expanduser()).is_dir():
        return Folder(str(path.resolve()))
    name = _HUB_PREFIX.sub("", text)
    if match := _FUNCTION.fullmatch(name):
        file = Path(match[1]).expanduser().resolve()
        module, import_path = (file.stem, file.parent) if file.suffix == ".py" else (match[1], Path.cwd())
        return Factory(f"{module}:{match[2]}", str(import_path))
    if path.exists() or "://" in name or name.startswith(("/", ".", "~")):
        raise SetupError(f"{text} is not a local folder; give one with a config.json and the weights")
    name, _, revision = name.partition("@")
    return Hub(name if "/" in name else _repository_in_timm(name), revision or None)


def read_config(folder: Path, file: str) -> dict[str, Any]:
    """Return the content of one of a model's JSON files, or an empty dict if the file is missing."""
    with as_setup_error(f"cannot read {folder / file}"):
        return dict(json.loads((folder / file).read_bytes())) if (folder / file).exists() else {}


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
        raise SetupError(f"{name} is neither a folder nor a pretrained model of timm; give OWNER/{name}")
    return found.hf_hub_id


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
