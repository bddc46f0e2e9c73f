"""A cluster of two Ray nodes on this machine, joined by address, with data only in S3."""

import os
import subprocess
import sys
import threading
from contextlib import suppress

import psutil
import pytest

from tests.support.archives import contents
from tests.support.commands import finish, start, titled, wait_until
from tests.support.s3 import free_port


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.fixture
def nodes(tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head probes cloud metadata addresses
    # The nodes have no credentials of their own: the driver's travel with its tasks.
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name} | {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:1",
        "RAY_health_check_period_ms": "500",
    }
    address, started = f"127.0.0.1:{free_port()}", []

    def node(*options):
        log = home / f"{len(started)}.log"
        common = ["--block", "--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"]
        ports = ["--min-worker-port=0", "--max-worker-port=0", "--dashboard-agent-listen-port=0"]
        command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", *common, *ports, *options]
        with log.open("w") as output:
            started.append(psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT))
        wait_until(lambda: "Ray runtime started" in log.read_text() or started[-1].poll() is not None)
        assert started[-1].poll() is None, log.read_text()

    try:
        node("--head", f"--port={address.partition(':')[2]}", "--include-dashboard=false")
        node(f"--address={address}")
        yield address, *started
    finally:
        for process in started:
            kill_tree(process)


def test_both_nodes_work_and_the_run_outlives_one(undisturbed, places, proxy, nodes):
    address, head, worker = nodes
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
    finish(start("run", *places, "--address", address))
    assert both_busy.is_set()
    assert contents(places[1]) == undisturbed[1]
