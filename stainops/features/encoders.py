"""From the name that a user gives to one exact set of weights, which any worker can find again.

Features of a new slide, in this process.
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
_HUB_PREFIX = re.compile(r"^hf[-_]hub:")  # as timm's model cards spell a name
_COMMENT = re.compile(r"(?m)^\s*#.*")
_SETTINGS = ["*.json", "*.py"]
_WEIGHTS = (["*.safetensors"], ["*.bin", "*.pth"])  # the second only for want of the first


class Encoded(NamedTuple):
    features: NDArray[np.float32]
    """(n, d)."""
    side: int
    """Of the tiles, as the model saw them."""
    notice: str | None
    """What the user should know of the model."""


def require_extra(*modules: str) -> None:
    if missing := [module for module in modules if not find_spec(module)]:
        raise SetupError(f"this needs {' and '.join(missing)}; install the extra `stainops[embed]`")


@contextmanager
def explained(what: str) -> Iterator[None]:
    """A model is other people's code, and may raise anything."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise SetupError(f"{what}: {type(error).__name__}: {cause}") from error


@dataclass(frozen=True)
class Hub:
    """A repository of the Hugging Face Hub. Its revision is a commit."""

    name: str
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.rpartition("/")[2]

    def pinned(self, earlier: str | None) -> Self:
        """Unless told otherwise, stay with the `earlier` revision, whatever has been published since."""
        return replace(self, revision=replace(self, revision=self.revision or earlier).folder().name)

    def folder(self) -> Path:
        """Downloads what the cache lacks."""
        require_extra("huggingface_hub")
        from huggingface_hub import errors, snapshot_download

        try:
            for weights in _WEIGHTS:
                wanted = _SETTINGS + weights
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
                f"{self.name} is no folder, and cannot be fetched from Hugging Face: {cause}"
            ) from None
        return folder


@dataclass(frozen=True)
class Folder:
    """A model as transformers or timm saved it. Its revision is a digest of its files."""

    name: str
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return Path(self.name).name

    def pinned(self, earlier: str | None) -> Self:
        return replace(self, revision=self._digest())

    def folder(self) -> Path:
        _require_same(self, self._digest())
        return Path(self.name)

    def _digest(self) -> str:
        digest = hashlib.sha256()
        with explained(f"cannot read {self.name}"):
            for path in _files(Path(self.name), [*_SETTINGS, *_WEIGHTS[0], *_WEIGHTS[1]]):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()[:40]


@dataclass(frozen=True)
class Factory:
    """module:function, which returns a model. Its revision is a digest of the code and the weights."""

    name: str
    search: str
    """Where the module lies, unless it is installed."""
    revision: str | None = None

    @property
    def short_name(self) -> str:
        return self.name.partition(":")[2]

    def pinned(self, earlier: str | None) -> Self:
        return replace(self, revision=self._called()[1])

    def model(self) -> Any:
        model, revision = self._called()
        _require_same(self, revision)
        return model

    def _called(self) -> tuple[Any, str]:
        import torch

        if self.search not in sys.path:
            sys.path.append(self.search)
        with explained(f"cannot load the encoder {self.name}"), torch.random.fork_rng(devices=[]):
            module = importlib.import_module(self.name.partition(":")[0])
            torch.default_generator.manual_seed(0)  # so that every worker draws the same random weights
            if not callable(model := getattr(module, self.short_name)()):
                raise SetupError(f"{self.name} must return a torch module, not {type(model).__name__}")
            code = _COMMENT.sub("", inspect.getsource(module))
            digest = hashlib.sha256(" ".join(code.split()).encode())
            for tensor in model.state_dict().values() if isinstance(model, torch.nn.Module) else ():
                digest.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return model, digest.hexdigest()[:40]


Encoder = Hub | Folder | Factory


def find_encoder(text: str) -> Encoder:
    """Nothing is downloaded or run until the result is `pinned`."""
    require_extra("torch")
    if (path := Path(text).expanduser()).is_dir():
        return Folder(str(path.resolve()))
    name = _HUB_PREFIX.sub("", text)
    if match := _FUNCTION.fullmatch(name):
        file = Path(match[1]).expanduser().resolve()
        module, search = (file.stem, file.parent) if file.suffix == ".py" else (match[1], Path.cwd())
        return Factory(f"{module}:{match[2]}", str(search))
    if path.exists() or "://" in name or name.startswith(("/", ".", "~")):
        raise SetupError(f"{text} is not a local folder; an encoder's holds its config.json and its weights")
    name, _, revision = name.partition("@")
    return Hub(name if "/" in name else _repository_in_timm(name), revision or None)


def settings_in(folder: Path, file: str) -> dict[str, Any]:
    """One of a model's JSON files; empty if it has none."""
    with explained(f"cannot read {folder / file}"):
        return dict(json.loads((folder / file).read_bytes())) if (folder / file).exists() else {}


def _require_same(encoder: Encoder, revision: str) -> None:
    if revision != encoder.revision:
        raise SetupError(f"{encoder.name} is not the same on every node, or changes each time it is loaded")


def _repository_in_timm(name: str) -> str:
    if "." in name:  # architecture.weights
        return f"timm/{name}"
    require_extra("timm")
    with explained("cannot import timm"):
        import timm
    if not (found := timm.is_model(name) and timm.get_pretrained_cfg(name)) or not found.hf_hub_id:
        raise SetupError(f"{name} is neither a folder nor a pretrained model of timm; give OWNER/{name}")
    return found.hf_hub_id


def _files(folder: Path, patterns: list[str]) -> list[Path]:
    return sorted(path for pattern in patterns for path in folder.glob(pattern))
