"""Ray nodes in network namespaces of their own. The network joins them to each other, and to nothing else."""

import ctypes
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from tests.support.commands import kill, wait_until

HEAD = "10.0.0.1"
ADDRESS = f"{HEAD}:6379"
_NODE = "-m ray.scripts.scripts start --block --object-store-memory=100000000 --disable-usage-stats"


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        kill([*process.children(recursive=True), process])
    process.wait()


@contextmanager
def network():
    if subprocess.run("unshare --net ip link add hub type bridge", shell=True, check=False).returncode:
        pytest.skip("needs `ip`, and the right to make network namespaces")
    with ExitStack() as cleanup:
        yield Network(cleanup)


class Network:
    """The head's namespace has a bridge, to which each worker's namespace has a cable."""

    def __init__(self, cleanup):
        self._cleanup, self._workers = cleanup, 0
        self.home = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        (self.home / "ray_bootstrap_config.yaml").write_text("{}")  # or the head probes metadata addresses
        self.environment = {
            "HOME": str(self.home),
            "RAY_TMPDIR": str(self.home),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        self._hub = self._namespace()
        _ip(self._hub, "link add hub type bridge", f"address add {HEAD}/24 dev hub", "link set hub up")

    def start_head(self, *options, **environment):
        head = ["--head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", *options]
        return self._node(self._hub, HEAD, head, environment)

    def start_worker(self):
        self._workers += 1
        host, address, cable = self._namespace(), f"10.0.0.{1 + self._workers}", f"cable{self._workers}"
        _ip(
            self._hub,
            f"link add {cable} type veth peer eth0 netns {host.pid}",
            f"link set {cable} master hub up",
        )
        _ip(host, f"address add {address}/24 dev eth0", "link set eth0 up")
        return self._node(host, address, [f"--address={ADDRESS}", "--num-cpus=1"], {})

    def python(self, *arguments, **environment):
        """Start Python beside the head."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return self._python(self._hub, arguments, os.environ | self.environment | environment, **pipes)

    def listen(self):
        """Return a socket of this process that listens at the head's address."""

        def from_within():
            with Path(f"/proc/{self._hub.pid}/ns/net").open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
            return socket.create_server((HEAD, 0))

        with ThreadPoolExecutor(1) as thread:  # Only this thread enters the namespace.
            return thread.submit(from_within).result()

    def _namespace(self):
        holder = psutil.Popen(["unshare", "--net", "sleep", "infinity"])
        self._cleanup.callback(kill_tree, holder)
        wait_until(lambda: holder.name() == "sleep")
        _ip(holder, "link set lo up")
        return holder

    def _python(self, host, arguments, environment, **options):
        command = [*_inside(host), sys.executable, "-u", *map(str, arguments)]
        self._cleanup.callback(kill_tree, process := psutil.Popen(command, env=environment, **options))
        return process

    def _node(self, host, address, options, environment):
        # The nodes have no credentials of their own: the driver's travel with its tasks.
        inherited = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
        arguments, log = [*_NODE.split(), f"--node-ip-address={address}", *options], self.home / address
        with log.open("w") as output:
            environment = inherited | self.environment | environment
            node = self._python(host, arguments, environment, stdout=output, stderr=subprocess.STDOUT)
        wait_until(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None)
        assert node.poll() is None, log.read_text()
        return node


def _inside(host):
    return ["nsenter", f"--net=/proc/{host.pid}/ns/net"]


def _ip(host, *commands):
    subprocess.run([*_inside(host), "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)
