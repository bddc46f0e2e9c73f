"""A cluster of two Ray nodes on this machine, joined by address, with data only in S3."""

import os
import secrets
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from tests.support.archives import contents
from tests.support.commands import finish, kill, start, titled, wait_until
from tests.support.s3 import free_port

pytestmark = pytest.mark.slow

HEAD_NODE = """start --head --block --num-cpus=1 --object-store-memory=100000000 --disable-usage-stats
--include-dashboard=false --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"""
# What `ray start --address` does, but for refusing to stay on loopback.
WORKER_NODE = """
import signal, sys
from ray._private import node, parameter
options = dict(gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, object_store_memory=10**8)
worker = node.Node(parameter.RayParams(**options), head=False)
print("Ray runtime started")
signal.pause()
"""


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        kill([*process.children(recursive=True), process])
    process.wait()


@pytest.fixture
def nodes(tmp_path_factory, monkeypatch, deaf):
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # loopback only
    monkeypatch.setenv("RAY_AUTH_MODE", "token")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head probes cloud metadata addresses
    # The nodes have no credentials of their own: the driver's travel with its tasks.
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name} | {
        "HOME": str(home),
        "RAY_USAGE_STATS_REPORT_URL": f"http://{deaf}",
        "RAY_health_check_initial_delay_ms": "0",
        "RAY_health_check_period_ms": "500",
    }
    port, started = free_port(), []

    def node(*arguments):
        log = home / f"{len(started)}.log"
        with log.open("w") as output:
            command = [sys.executable, "-u", *arguments]
            started.append(psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        wait_until(lambda: "Ray runtime started" in log.read_text() or started[-1].poll() is not None)
        assert started[-1].poll() is None, log.read_text()

    try:
        node("-m", "ray.scripts.scripts", *HEAD_NODE.split(), f"--port={port}")
        node("-c", WORKER_NODE, f"127.0.0.1:{port}")
        yield f"127.0.0.1:{port}", *started
    finally:
        for process in started:
            kill_tree(process)


def test_both_nodes_work_and_the_run_outlives_one(undisturbed, places, proxy, nodes, monkeypatch, tmp_path):
    address, head, worker = nodes
    with monkeypatch.context() as patch:
        patch.delenv("RAY_AUTH_TOKEN")
        refused = finish(start("run", *places, "--address", address, env={"HOME": str(tmp_path)}), 2)
        assert "token" in refused.stderr.splitlines()[-1]

    both_busy, lock = threading.Event(), threading.Lock()

    def lose_the_worker_node(method, path):
        # Blocks are held up until each node has one in hand.
        if method == "PUT" and "long.tiff.zarr/normalized/0/c/" in path:
            with lock:
                if not both_busy.is_set():
                    wait_until(lambda: titled(head, "ray::dask") and titled(worker, "ray::dask"), 50)
                    kill_tree(worker)
                    both_busy.set()

    proxy.before = lose_the_worker_node
    finish(start("run", *places, env={"RAY_ADDRESS": address}))  # as in a Ray job
    assert both_busy.is_set()
    assert contents(places[1]) == undisturbed[1]
