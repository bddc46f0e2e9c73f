"""Build and cache the botocore client for an `Access`, and pass its credentials to a cluster's workers."""

import os
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from stainops.errors import SetupError, StorageError
from stainops.storage.backend import CONNECTIONS
from stainops.storage.s3.access import Access, Keys

_fallback_keys: dict[str | None, Keys] = {}
"""The driver's temporary keys for each profile, used by a worker that cannot get its own."""

_connecting = threading.Lock()  # Without the lock, concurrent requests would each build a client.
os.register_at_fork(
    before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release
)


@dataclass(frozen=True)
class Connection:
    """A botocore S3 client, with the credentials that it signs with."""

    client: Any
    credentials: Any
    """botocore's credentials, which renew themselves if they can, or None if requests are anonymous."""
    sends_checksums: bool
    """Whether uploads carry a CRC32. If not, their content is covered by the request's signature."""


def connect(access: Access) -> Connection:
    """Return the connection for an access.

    Connections are cached per process, because one inherited through a fork would share its parent's sockets.
    """
    with _connecting:
        if access.keys:
            return _build_connection(access, os.getpid())
        fallback = _fallback_keys.get(access.profile)
        return _build_connection(access, os.getpid(), fallback, _credentials_file_version())


def serialize_access(access: Access) -> tuple[dict[str, Any], Keys | None]:
    """Return the fields and fallback keys with which a worker reaches the same store as the same user.

    Permanent keys are put in the fields. Temporary keys are only a fallback for a worker that cannot get its
    own. The result holds secrets, so only the engine may send it.
    """
    if access.role is None:
        return vars(access), None
    connection, fallback = connect(access), None
    if not is_aws(endpoint := connection.client.meta.endpoint_url):
        access = replace(access, endpoint_url=endpoint)
    if (region := connection.client.meta.region_name) != "aws-global":
        access = replace(access, region=region)
    if connection.credentials:
        keys = current_keys(connection)
        if keys.token and not access.keys:
            fallback = keys
        else:
            access = replace(access, keys=keys, profile=None)
    return vars(access), fallback


def deserialize_access(serialized: tuple[dict[str, Any], Keys | None]) -> Access:
    """Rebuild an access on a worker from the result of `serialize_access`.

    The fallback keys are stored for the whole process, so that files which earlier tasks left open also use
    the newest ones.
    """
    fields, fallback = serialized
    access = Access(**fields)
    if fallback:
        _fallback_keys[access.profile] = fallback
    return access


def current_keys(connection: Connection) -> Keys:
    """Return the keys that a connection signs with, renewing them if they are about to expire."""
    try:
        return Keys(*connection.credentials.get_frozen_credentials()[:3])
    except Exception as error:  # noqa: BLE001 - each provider has exceptions of its own
        raise StorageError(f"cannot get or renew the AWS credentials: {error}") from None


def is_aws(endpoint_url: str) -> bool:
    host = endpoint_url.split("/")[2].partition(":")[0].lower()
    return host.endswith((".amazonaws.com", ".amazonaws.com.cn"))


def _credentials_file_version() -> int | None:
    """Return the AWS credentials file's mtime, which changes when a login tool renews a session token."""
    with suppress(OSError, RuntimeError):
        path = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        return path.expanduser().stat().st_mtime_ns
    return None


@lru_cache(maxsize=16)
def _build_connection(
    access: Access, pid: int, fallback: Keys | None = None, file_version: int | None = None
) -> Connection:
    """Build a connection. `pid` and `file_version` serve only as parts of the cache key."""
    import botocore
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    try:
        session = _session(access, fallback)
        credentials = None if access.anonymous else session.get_credentials()
        sends_checksums = session.get_config_variable("request_checksum_calculation") != "when_required"
        config = Config(
            signature_version=None if credentials else botocore.UNSIGNED,
            max_pool_connections=CONNECTIONS,
            connect_timeout=5,
            read_timeout=60,
            # Retries happen in one place, `retry.request`, which also catches a truncated body.
            retries={"total_max_attempts": 1},
            # A CRC in a signed header guards a write, at a third of the cost of signing its bytes.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            s3={"payload_signing_enabled": False} if sends_checksums else None,
            parameter_validation=False,
        )
        client = session.create_client("s3", access.region, endpoint_url=access.endpoint_url, config=config)
    except BotoCoreError as error:
        raise SetupError(f"cannot use the AWS configuration: {error}") from None
    except ValueError:  # Its message would repeat the endpoint, including any password.
        raise SetupError("endpoint_url in the AWS configuration must look like https://host:9000") from None
    return Connection(client, credentials, sends_checksums)


def _session(access: Access, fallback: Keys | None) -> Any:
    """Return a botocore session with the access's keys, or else the machine's, or else the fallback keys."""
    from botocore.session import Session

    lacks_profile = access.profile and access.profile not in Session().available_profiles
    if lacks_profile and not fallback:
        raise SetupError(
            f"this machine has no AWS profile {access.profile!r}; "
            f"correct {access.variable('PROFILE')} or AWS_PROFILE"
        )
    session = Session(profile=None if lacks_profile else access.profile)
    # No date in a response is used, and parsing them is most of a listing's cost.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        # The EC2 metadata service is opt-in, so that we contact only the storage that the user named.
        session.get_component("credential_provider").remove("iam-role")
    if access.keys:
        session.set_credentials(*access.keys)
    elif fallback and (lacks_profile or not session.get_credentials()):
        session.set_credentials(*fallback)
    return session
