"""Endpoints and credentials. They come from the environment alone, so no setting ever holds a secret."""

import os
from dataclasses import dataclass, field
from functools import cache
from typing import Literal, Self

import fsspec

Role = Literal["source", "dest"]

CONNECTIONS = 16


@dataclass(frozen=True)
class Access:
    """How to reach an S3 store. Whatever is None is left to the AWS configuration of the machine."""

    endpoint_url: str | None = field(default=None, repr=False)
    region: str | None = None
    profile: str | None = None
    anonymous: bool = False
    key: str | None = field(default=None, repr=False)
    secret: str | None = field(default=None, repr=False)
    token: str | None = field(default=None, repr=False)

    @classmethod
    def from_environment(cls, role: Role) -> Self:
        """Read `STAINOPS_SOURCE_*` or `STAINOPS_DEST_*`, falling back on `AWS_*`."""
        own = f"STAINOPS_{role.upper()}_"

        def first(*names: str) -> str | None:
            return next(filter(None, map(os.environ.get, names)), None)

        # Keys are taken as a set: one account's session token must not join another's key.
        keys = own if first(f"{own}ACCESS_KEY_ID", f"{own}PROFILE") else "AWS_"
        return cls(
            endpoint_url=first(f"{own}ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"),
            region=first(f"{own}REGION", "AWS_REGION", "AWS_DEFAULT_REGION"),
            profile=first(f"{own}PROFILE"),
            anonymous=(first(f"{own}ANONYMOUS") or "").lower() in ("1", "true", "yes"),
            key=first(f"{keys}ACCESS_KEY_ID"),
            secret=first(f"{keys}SECRET_ACCESS_KEY"),
            token=first(f"{keys}SESSION_TOKEN"),
        )


def filesystem(protocol: str, access: Access) -> fsspec.AbstractFileSystem:
    """This process's own client: one inherited through a fork would share its parent's sockets."""
    return _filesystem(protocol, access, os.getpid())


@cache
def _filesystem(protocol: str, access: Access, pid: int) -> fsspec.AbstractFileSystem:
    if protocol != "s3":
        return fsspec.filesystem(protocol, skip_instance_cache=True, use_listings_cache=False)

    from aiobotocore.session import AioSession
    from fsspec.asyn import get_loop, sync

    session = AioSession(profile=access.profile)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        # Unless asked, contact nothing but the storage that the user named.
        session.get_component("credential_provider").remove("iam-role")
    named = {
        "endpoint_url": access.endpoint_url,
        "key": access.key,
        "secret": access.secret,
        "token": access.token,
        "client_kwargs": access.region and {"region_name": access.region},
    }
    options = fsspec.config.conf.get("s3", {}) | {name: value for name, value in named.items() if value}
    if access.anonymous or not (options.get("key") or sync(get_loop(), session.get_credentials)):
        options["anon"] = True
    # Retries happen in one place, `retrying`, which also sees a body that ends early.
    config = {"max_pool_connections": CONNECTIONS, "retries": {"total_max_attempts": 1}}
    options["config_kwargs"] = options.get("config_kwargs", {}) | config
    s3 = fsspec.filesystem(
        "s3",
        session=session,
        skip_instance_cache=True,
        use_listings_cache=False,
        max_concurrency=1,
        **options,
    )
    s3.retries = 1
    s3.read_timeout = 60
    return s3
