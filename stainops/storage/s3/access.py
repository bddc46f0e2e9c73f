"""Endpoints and credentials. They come from the environment alone, so no setting ever holds a secret."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import fsspec

from stainops.errors import SetupError

Role = Literal["source", "dest"]

_ENDPOINT = r"(?i)https?://[^\s@?/]+(/[^\s@?]*)?"


class Keys(NamedTuple):
    key: str
    secret: str
    token: str | None


@dataclass(frozen=True)
class Access:
    """How to reach an S3 store. Whatever is None is left to the AWS configuration of the machine.

    It pickles as its role alone, and reads the environment again where it is loaded, so that no checkpoint
    or cache holds a key. Only `aws.lend` sends more.
    """

    role: Role | None = None
    endpoint_url: str | None = field(default=None, repr=False)
    region: str | None = None
    profile: str | None = None
    anonymous: bool = False
    requester_pays: bool = False
    kms_key: str | None = None
    keys: Keys | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, role: Role) -> Self:
        """Read `STAINOPS_SOURCE_*` or `STAINOPS_DEST_*`, then `AWS_*`, then fsspec's options."""
        own, shared = f"STAINOPS_{role.upper()}_", fsspec.config.conf.get("s3", {})
        endpoint = _first(f"{own}ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        endpoint = endpoint or (shared.get("client_kwargs", {}) | shared).get("endpoint_url")
        if endpoint and not re.fullmatch(_ENDPOINT, endpoint):
            raise SetupError(
                f"the {role}'s endpoint must look like https://host:9000, with no login in it; "
                f"correct {own}ENDPOINT_URL or AWS_ENDPOINT_URL"
            )
        # Keys are taken as a set: one account's session token must not join another's key.
        if _first(f"{own}ACCESS_KEY_ID", f"{own}PROFILE"):
            keys, profile = _keys(own), _first(f"{own}PROFILE")
        else:
            keys, profile = _keys("AWS_"), _first("AWS_PROFILE") or shared.get("profile")
            if not keys and shared.get("key"):
                keys = Keys(shared["key"], shared.get("secret", ""), shared.get("token"))
        return cls(
            role=role,
            endpoint_url=endpoint,
            region=_first(f"{own}REGION", "AWS_REGION", "AWS_DEFAULT_REGION"),
            profile=profile,
            anonymous=_is_on(f"{own}ANONYMOUS"),
            requester_pays=_is_on(f"{own}REQUESTER_PAYS"),
            kms_key=_first(f"{own}KMS_KEY_ID"),
            keys=keys,
        )

    def variable(self, name: str) -> str:
        return f"STAINOPS_{(self.role or 'source').upper()}_{name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return (Access.from_environment, (self.role,)) if self.role else (Access, ())


def store_name(endpoint_url: str) -> str:
    """An endpoint as "host:port/path", the same however it is spelt."""
    url = urlsplit(endpoint_url)
    host = "127.0.0.1" if url.hostname == "localhost" else url.hostname
    port = "" if url.port in (None, {"http": 80, "https": 443}.get(url.scheme)) else f":{url.port}"
    return f"{host}{port}{url.path.rstrip('/')}"


def _first(*names: str) -> str | None:
    """Stripped, since a secret that was read from a file often ends in a line break."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _is_on(name: str) -> bool:
    return (_first(name) or "").lower() in ("1", "true", "yes")


def _keys(prefix: str) -> Keys | None:
    if not (key := _first(f"{prefix}ACCESS_KEY_ID")):
        return None
    if not (secret := _first(f"{prefix}SECRET_ACCESS_KEY")):
        raise SetupError(f"{prefix}ACCESS_KEY_ID is set, but {prefix}SECRET_ACCESS_KEY is not; set both")
    return Keys(key, secret, _first(f"{prefix}SESSION_TOKEN"))
