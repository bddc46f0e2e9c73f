"""The endpoint and credentials of an S3 store.

They are read only from the environment, so that no setting of stainops ever holds a secret.
"""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import fsspec

from stainops.errors import SetupError

Role = Literal["source", "dest"]

_ENDPOINT_PATTERN = r"(?i)https?://[^\s@?/]+(/[^\s@?]*)?"


class Keys(NamedTuple):
    """An AWS access key ID, its secret and, if the credentials are temporary, their session token."""

    key: str
    secret: str
    token: str | None


@dataclass(frozen=True)
class Access:
    """The endpoint, credentials and options with which to reach an S3 store.

    A field that is None is left to the machine's AWS configuration. Only the role is pickled, and unpickling
    reads the environment again, so that no checkpoint or cache holds a key. The engine sends the full access
    to its workers with `connection.serialize_access`.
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
        """Return the access that the environment gives to SOURCE or DEST.

        `STAINOPS_SOURCE_*` or `STAINOPS_DEST_*` take precedence over `AWS_*`, and those over fsspec's
        options.
        """
        prefix, defaults = f"STAINOPS_{role.upper()}_", fsspec.config.conf.get("s3", {})
        endpoint = _getenv(f"{prefix}ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
        endpoint = endpoint or (defaults.get("client_kwargs", {}) | defaults).get("endpoint_url")
        if endpoint and not re.fullmatch(_ENDPOINT_PATTERN, endpoint):
            raise SetupError(
                f"the {role}'s endpoint must look like https://host:9000, with no login in it; "
                f"correct {prefix}ENDPOINT_URL or AWS_ENDPOINT_URL"
            )
        # All keys come from one place, so that one account's session token is never used with another's key.
        if _getenv(f"{prefix}ACCESS_KEY_ID", f"{prefix}PROFILE"):
            keys, profile = _read_keys(prefix), _getenv(f"{prefix}PROFILE")
        else:
            keys, profile = _read_keys("AWS_"), _getenv("AWS_PROFILE") or defaults.get("profile")
            if not keys and defaults.get("key"):
                keys = Keys(defaults["key"], defaults.get("secret", ""), defaults.get("token"))
        return cls(
            role=role,
            endpoint_url=endpoint,
            region=_getenv(f"{prefix}REGION", "AWS_REGION", "AWS_DEFAULT_REGION"),
            profile=profile,
            anonymous=_is_enabled(f"{prefix}ANONYMOUS"),
            requester_pays=_is_enabled(f"{prefix}REQUESTER_PAYS"),
            kms_key=_getenv(f"{prefix}KMS_KEY_ID"),
            keys=keys,
        )

    def variable(self, name: str) -> str:
        """Return the full name of this role's environment variable, such as STAINOPS_DEST_REGION."""
        return f"STAINOPS_{(self.role or 'source').upper()}_{name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return (Access.from_environment, (self.role,)) if self.role else (Access, ())


def store_name(endpoint_url: str) -> str:
    """Return an endpoint URL in the canonical form "host:port/path", without a default port."""
    url = urlsplit(endpoint_url)
    host = "127.0.0.1" if url.hostname == "localhost" else url.hostname
    port = "" if url.port in (None, {"http": 80, "https": 443}.get(url.scheme)) else f":{url.port}"
    return f"{host}{port}{url.path.rstrip('/')}"


def _getenv(*names: str) -> str | None:
    """Return the value of the first of these environment variables that is not blank, or None.

    The value is stripped, because a secret that was read from a file often ends in a line break.
    """
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)


def _is_enabled(name: str) -> bool:
    return (_getenv(name) or "").lower() in ("1", "true", "yes")


def _read_keys(prefix: str) -> Keys | None:
    """Return the keys in the environment variables that start with `prefix`, or None if there are none."""
    if not (key := _getenv(f"{prefix}ACCESS_KEY_ID")):
        return None
    if not (secret := _getenv(f"{prefix}SECRET_ACCESS_KEY")):
        raise SetupError(f"{prefix}ACCESS_KEY_ID is set, but {prefix}SECRET_ACCESS_KEY is not; set both")
    return Keys(key, secret, _getenv(f"{prefix}SESSION_TOKEN"))
