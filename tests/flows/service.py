"""The service as an operator runs it, and what its Prefect server says through the REST API."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

from tests.support.commands import wait_until
from tests.support.s3 import free_port

PROJECT = Path(__file__).resolve().parents[2]
FINAL = ("COMPLETED", "FAILED", "CANCELLED", "CRASHED")
_EAGER = {
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "1",
    "PREFECT_SERVER_SERVICES_SCHEDULER_MAX_RUNS": "3",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "1",
    "PREFECT_WORKER_QUERY_SECONDS": "1",
    "PREFECT_WORKER_PREFETCH_SECONDS": "0",
    "PREFECT_SERVER_UI_ENABLED": "false",
}


def eventually(condition, seconds=300):
    return wait_until(condition, seconds, pause=0.5)  # gently enough for a server


@dataclass
class Service:
    process: psutil.Popen
    home: Path
    api: httpx.Client

    @property
    def environment(self):
        """What a user of this server sets."""
        return {
            "PREFECT_HOME": str(self.home),
            "PREFECT_API_URL": str(self.api.base_url).rstrip("/"),
            "PREFECT_API_AUTH_STRING": (self.home / "stainops-login").read_text().strip(),
        }

    def send(self, method, path, **body):
        def answered():
            answer = self.api.request(method, path, json=body or None)
            return answer.status_code != 503 and answer  # its database is busy; Prefect's client retries too

        return eventually(answered)

    def ask(self, method, path, **body):
        answer = self.send(method, path, **body)
        assert answer.is_success, answer.text
        return answer.json() if answer.content else None

    def deployment(self, name):
        return self.ask("GET", f"deployments/name/stainops/{name}")

    def request_run(self, name="ad-hoc", **body):
        return self.send("POST", f"deployments/{self.deployment(name)['id']}/create_flow_run", **body)

    def ended(self, run):
        def final():
            now = self.ask("GET", f"flow_runs/{run['id']}")
            return now if now["state_type"] in FINAL else None

        return eventually(final)

    def runs(self, **conditions):
        return self.ask("POST", "flow_runs/filter", flow_runs=conditions)

    def of_run(self, things, run):
        return self.ask("POST", f"{things}/filter", **{things: {"flow_run_id": {"any_": [run["id"]]}}})

    def artifact(self, run, key):
        (found,) = [artifact for artifact in self.of_run("artifacts", run) if artifact["key"] == key]
        return json.loads(found["data"])

    def events(self, name):
        return self.ask("POST", "events/filter", filter={"event": {"name": [name]}})["events"]

    def remembers(self, text):
        """Whether the text is anywhere in Prefect's database, its other files, or the service's output."""
        return any(text.encode() in path.read_bytes() for path in self.home.rglob("*") if path.is_file())


@contextmanager
def started(output, *arguments, cwd, env):
    """A service, once its worker is ready."""
    with output.open("w") as file:
        environment = os.environ | _EAGER | env | {"PYTHONUNBUFFERED": "1"}
        command = [sys.executable, "-m", *arguments]
        process = psutil.Popen(command, cwd=cwd, env=environment, stdout=file, stderr=subprocess.STDOUT)
    try:
        eventually(lambda: "started!" in output.read_text() or process.poll() is not None)
        assert process.poll() is None, output.read_text()
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(90)


@contextmanager
def serving(home, *arguments, env):
    """`python -m flows.serve`, with a server of its own."""
    port, env = free_port(), env | {"PREFECT_HOME": str(home)}
    command = ["flows.serve", *arguments, f"--port={port}"]
    with started(home / "output.log", *command, cwd=PROJECT, env=env) as process:
        login = tuple((home / "stainops-login").read_text().strip().split(":"))
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api", auth=login, timeout=60) as api:
            yield Service(process, home, api)
