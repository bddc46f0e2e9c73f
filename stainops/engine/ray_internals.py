"""Every use of Ray's private interfaces. pyproject.toml limits Ray to the releases tested with them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from ray._private import node, parameter, ray_constants, services
from ray._private.authentication.authentication_token_setup import ensure_token_if_auth_enabled
from ray._raylet import GcsClient  # type: ignore[attr-defined]
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental import internal_kv

ON_HEAD = {"node:__internal_head__": 0.001}
"""The resource request that makes a task run on the head node."""

_DRIVER_NODE = "stainops-driver"
_NAMESPACE = b"stainops"
_STATUS_SECONDS = 60


def put_key(key: str, timeout: float | None = None) -> None:
    """Add a key, without a value, to Ray's key-value store. Raise `RayError` after `timeout` seconds."""
    if client := internal_kv.internal_kv_get_gcs_client():
        client.internal_kv_put(key.encode(), b"", True, _NAMESPACE, timeout=timeout)
    else:  # A ray:// connection has no such client, and no timeout.
        internal_kv._internal_kv_put(key, b"", namespace=_NAMESPACE)


def has_key(key: str) -> bool:
    return bool(internal_kv._internal_kv_exists(key, namespace=_NAMESPACE))


def take_keys(prefix: str) -> list[str]:
    """Delete the keys that begin with `prefix`, and return the rest of each. One added meanwhile is lost."""
    if keys := internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE):
        internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)
    return [key.decode().removeprefix(prefix) for key in keys]


def refused_request() -> Counter[str]:
    """Return the resources of the last request that the autoscaler found it can never meet, if any."""
    refused = Counter[str]()
    if client := internal_kv.internal_kv_get_gcs_client():  # There is none with a ray:// address.
        status = GetClusterStatusReply.FromString(client.get_cluster_status(timeout_s=_STATUS_SECONDS))
        for constraint in status.autoscaling_state.infeasible_cluster_resource_constraints:
            for group in constraint.resource_requests:
                refused.update(dict.fromkeys(group.request.resources_bundle, group.count))
    return refused


def loopback_only() -> AbstractContextManager[None]:
    """Patch Ray so that a cluster started in this block neither listens nor connects beyond this machine."""
    # Ray has no options for these three processes. Even with the dashboard and usage statistics off, the
    # first probes cloud metadata addresses. The autoscaler and the log forwarder only slow the start.
    unwanted = ("start_api_server", "start_monitor", "start_log_monitor")
    changes = [(node.Node, name, lambda *_, **__: None) for name in unwanted]
    return _patched(
        *changes, (ray_constants, "ENABLE_RAY_CLUSTER", False)
    )  # The caller may have imported Ray.


def without_uv_upload() -> AbstractContextManager[None]:
    """Patch Ray so that a connection made in this block ignores `uv run`.

    Ray would otherwise upload the working directory, slides included, and build an environment from it for
    each worker. Its variable for this is read only on import, which the caller may already have done.
    """
    return _patched((ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False))


@contextmanager
def _patched(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Set each (owner, attribute, value) for the duration of the block."""
    with ExitStack() as restore:
        for owner, name, value in changes:
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


def has_local_node(address: str) -> bool:
    """Return whether the cluster has a node on this host.

    A node that another run of stainops started does not count, because it ends with that run.
    """
    # GcsClient aborts the process if it needs a token and has none.
    ensure_token_if_auth_enabled(None, create_token_if_missing=False)
    head = services.canonicalize_bootstrap_address_or_die(address)
    members = GcsClient(address=head).get_all_node_info().items()
    permanent = {key.hex() for key, info in members if info.node_name != _DRIVER_NODE}
    return bool(permanent & services.find_node_ids())


@contextmanager
def local_node(address: str, folder: str, object_store_bytes: int) -> Iterator[None]:
    """Run a node on this host that joins the cluster but takes no work, for the duration of the block.

    A node made by `ray start` would outlive the run.
    """
    head = services.canonicalize_bootstrap_address_or_die(address)
    parameters = parameter.RayParams(
        gcs_address=head,
        node_name=_DRIVER_NODE,
        temp_dir=folder,
        node_ip_address=services.get_node_ip_address(head),
        num_cpus=0,
        num_gpus=0,
        resources={"TPU": 0},
        object_store_memory=object_store_bytes,
        include_log_monitor=False,  # type: ignore[arg-type]
    )
    local = node.Node(parameters, head=False, shutdown_at_exit=False)
    try:
        yield
    finally:
        local.kill_all_processes(check_alive=False, allow_graceful=True, wait=True)
