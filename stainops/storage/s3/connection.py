"""From an `Access` to a botocore client: whose keys it signs with, here and on a cluster's workers."""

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

_standby: dict[str | None, Keys] = {}  # on a worker, by profile
_connecting = threading.Lock()  # or sixteen threads would each build a client
os.register_at_fork(
    before=_connecting.acquire, after_in_parent=_connecting.release, after_in_child=_connecting.release
)


@dataclass(frozen=True)
class Connection:
    client: Any
    credentials: Any
    """botocore's, which renew themselves if they can. None if requests are anonymous."""
    sends_checksums: bool


def connection(access: Access) -> Connection:
    """This process's own: one inherited through a fork would share its parent's sockets."""
    with _connecting:
        if access.keys:
            return _connect(access, os.getpid())
        return _connect(access, os.getpid(), _standby.get(access.profile), _credentials_file_version())


def lend(access: Access) -> tuple[dict[str, Any], Keys | None]:
    """What a worker needs to reach the same store as the same user. It holds keys: only the engine sends it.

    Lasting keys are simply used. Temporary ones are a standby for a worker that cannot get its own.
    """
    if access.role is None:
        return vars(access), None
    linked, standby = connection(access), None
    if not is_aws(endpoint := linked.client.meta.endpoint_url):
        access = replace(access, endpoint_url=endpoint)
    if (region := linked.client.meta.region_name) != "aws-global":
        access = replace(access, region=region)
    if linked.credentials:
        keys = current_keys(linked)
        if keys.token and not access.keys:
            standby = keys
        else:
            access = replace(access, keys=keys, profile=None)
    return vars(access), standby


def borrow(loan: tuple[dict[str, Any], Keys | None]) -> Access:
    """What a worker makes of `lend`. Each task's standby also serves what earlier tasks left open."""
    access = Access(**loan[0])
    if loan[1]:
        _standby[access.profile] = loan[1]
    return access


def current_keys(linked: Connection) -> Keys:
    try:
        return Keys(*linked.credentials.get_frozen_credentials()[:3])
    except Exception as error:  # noqa: BLE001 - each provider has exceptions of its own
        raise StorageError(f"cannot get or renew the AWS credentials: {error}") from None


def is_aws(endpoint_url: str) -> bool:
    host = endpoint_url.split("/")[2].partition(":")[0].lower()
    return host.endswith((".amazonaws.com", ".amazonaws.com.cn"))


def _credentials_file_version() -> int | None:
    """A login tool renews a session token by writing this file again."""
    with suppress(OSError, RuntimeError):
        path = Path(os.environ.get("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"))
        return path.expanduser().stat().st_mtime_ns
    return None


@lru_cache(maxsize=16)
def _connect(
    access: Access, pid: int, standby: Keys | None = None, file_version: int | None = None
) -> Connection:
    import botocore
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError

    try:
        session = _session(access, standby)
        credentials = None if access.anonymous else session.get_credentials()
        sends_checksums = session.get_config_variable("request_checksum_calculation") != "when_required"
        config = Config(
            signature_version=None if credentials else botocore.UNSIGNED,
            max_pool_connections=CONNECTIONS,
            connect_timeout=5,
            read_timeout=60,
            # Retries happen in one place, `retrying`, which also sees a body that ends early.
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
    except ValueError:  # its text would repeat the endpoint, and any password in that
        raise SetupError("endpoint_url in the AWS configuration must look like https://host:9000") from None
    return Connection(client, credentials, sends_checksums)


def _session(access: Access, standby: Keys | None) -> Any:
    from botocore.session import Session

    lacks_profile = access.profile and access.profile not in Session().available_profiles
    if lacks_profile and not standby:
        raise SetupError(
            f"this machine has no AWS profile {access.profile!r}; "
            f"correct {access.variable('PROFILE')} or AWS_PROFILE"
        )
    session = Session(profile=None if lacks_profile else access.profile)
    # No date in an answer is used, and parsing them is most of a listing's cost.
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    if os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "false":
        # Unless asked, contact nothing but the storage that the user named.
        session.get_component("credential_provider").remove("iam-role")
    if access.keys:
        session.set_credentials(*access.keys)
    elif standby and (lacks_profile or not session.get_credentials()):
        session.set_credentials(*standby)
    return session
