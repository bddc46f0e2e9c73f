"""Clusters of several real Ray nodes, which come and go."""

import json
import threading

import pytest

from tests.support.archives import contents
from tests.support.commands import finish, titled, wait_until
from tests.support.nodes import ADDRESS, kill_tree, network
from tests.support.proxy import proxy_to

pytestmark = pytest.mark.slow


@pytest.fixture
def nodes():
    with network() as nodes:
        yield nodes


def test_a_run_on_three_nodes_loses_one_and_gains_one(undisturbed, places, s3, nodes):
    released = threading.Event()

    def hold_blocks(method, path):
        if method == "PUT" and "long.tiff.zarr/normalized/0/c/" in path:
            released.wait()

    with proxy_to(s3, nodes.listen()) as proxy:
        proxy.before = hold_blocks
        nodes.start_head()
        kept, lost = nodes.start_worker(), nodes.start_worker()
        command = ["-m", "stainops", "run", *places]
        environment = {"AWS_ENDPOINT_URL": proxy.endpoint, "RAY_ADDRESS": ADDRESS}  # as in a Ray job
        refused = finish(nodes.python(*command, **environment, RAY_AUTH_TOKEN="wrong"), 2)
        assert "token" in refused.stderr.splitlines()[-1]

        run = nodes.python(*command, **environment)

        def wait_for_blocks_on(node):
            wait_until(lambda: titled(node, "ray::dask:block") or run.poll() is not None, pause=0.2)
            assert run.poll() is None, run.communicate()

        try:
            wait_for_blocks_on(kept)
            wait_for_blocks_on(lost)
            kill_tree(lost)
            wait_for_blocks_on(nodes.start_worker())
        finally:
            released.set()
        finish(run)
    assert contents(places[1]) == undisturbed[1]


def test_an_autoscaler_learns_the_demand_and_its_gpus_are_used_as_they_come(nodes):
    """This is Ray's own autoscaler, with the provider that starts its nodes as processes."""
    head_id, memory = "f" * 51 + "00000", {"object_store_memory": 10**8}
    kinds = {"ray.head.default": ({"CPU": 0}, 0), "cpu": ({"CPU": 1}, 1), "gpu": ({"CPU": 1, "GPU": 2}, 1)}
    config = {
        "cluster_name": "test",
        "max_workers": 2,
        "idle_timeout_minutes": 10,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        **{f"{kind}_commands": [] for kind in ("setup", "head_setup", "worker_setup", "initialization")},
        "head_node_type": "ray.head.default",
        "provider": {
            "type": "external",
            "module": "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider",
            "use_node_id_as_ip": True,
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            "launch_multiple": True,
            "head_node_id": head_id,
            "gcs_address": ADDRESS,
        },
        "available_node_types": {
            name: {"resources": resources | memory, "node_config": {}, "max_workers": count}
            for name, (resources, count) in kinds.items()
        },
    }
    nodes.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # The new nodes then seek no route out.
    (file := nodes.home / "autoscaling.json").write_text(json.dumps(config))
    nodes.start_head(
        f"--autoscaling-config={file}",
        AUTOSCALER_UPDATE_INTERVAL_S="1",
        RAY_FAKE_CLUSTER="1",
        RAY_enable_autoscaler_v2="1",
        RAY_CLOUD_INSTANCE_ID=head_id,
        RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id,
    )
    seen = json.loads(finish(nodes.python("-m", "tests.engine.autoscaled", ADDRESS)).stdout.splitlines()[-1])
    assert seen["backlog of 50, one worker"] == {"CPU": 1}
    assert seen["afterwards"] == seen["at the end"] == {}
    # Six GPUs are wanted, which the autoscaler refuses outright, since it has only two.
    assert seen["gpus of the actors"] == ["0", "1"]
    assert seen["last request"]["GPU"] < 6
