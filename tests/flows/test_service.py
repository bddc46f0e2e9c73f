"""The flow and its deployments, on one real Prefect server and worker, with data only in S3."""

import json
import os
import re
import socket
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from importlib.util import find_spec
from types import SimpleNamespace

import h5py
import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
import yaml

from stainops.storage import Location
from stainops.store.lease import Lease
from tests.flows.service import FINAL, PROJECT, eventually, serving, started
from tests.support.archives import contents, put_slide, table
from tests.support.commands import alive, titled
from tests.support.datasets import run_here
from tests.support.encoders import ENCODERS
from tests.support.proxy import proxy_to

pytestmark = pytest.mark.slow

RARELY = "0 2 29 2 *"
PASSWORD = "wJal/hunter2"


@pytest.fixture(scope="module")
def archive(s3):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environment.items():
            patch.setenv(name, value)
        yield s3.new_bucket()


@pytest.fixture(scope="module")
def service(s3, archive, tmp_path_factory):
    options = [f"--cron={RARELY}", "--timezone=Europe/Oslo", "--seed=7", "--engine=inline"]
    home = tmp_path_factory.mktemp("prefect")
    with serving(home, f"{archive}/in", f"{archive}/out", *options, env=s3.environment) as service:
        yield service


def fall_due(service):
    """Make the schedule fire until a run works and a later one has met it. Returns both, once ended."""
    deployment = service.deployment("scheduled")
    (schedule,) = deployment["schedules"]
    path = f"deployments/{deployment['id']}/schedules/{schedule['id']}"
    earlier = [run["id"] for run in service.runs(state={"type": {"any_": FINAL}})]

    def first(state):
        return eventually(lambda: service.runs(id={"not_any_": earlier}, state={"type": {"any_": state}}))[0]

    service.ask("PATCH", path, schedule={"cron": "* * * * * */3"})
    working, dropped = first(["RUNNING", "COMPLETED", "FAILED", "CRASHED"]), first(["CANCELLED"])
    service.ask("PATCH", path, schedule=schedule["schedule"])
    return service.ended(working), dropped


@pytest.fixture(scope="module")
def nights(s3, archive, service, tmp_path_factory):
    """Three slides and a broken file on the first night. Then the file goes, and an odd slide comes."""
    folder = tmp_path_factory.mktemp("slides")
    for seed in range(3):
        put_slide(folder / f"first/oslo/{seed}.tiff", "centre-a", seed)
    (folder / "first/oslo/broken.svs").write_bytes((folder / "first/oslo/0.tiff").read_bytes()[:5000])
    s3.upload(folder / "first", f"{archive}/in")
    first, dropped = fall_due(service)

    def written():
        objects = s3.client().list_objects_v2(Bucket=archive.removeprefix("s3://"), Prefix="out/slides/")
        return {item["Key"]: item["LastModified"] for item in objects["Contents"]}

    before = written()
    Location.parse(f"{archive}/in/oslo/broken.svs").delete()
    put_slide(folder / "second/oslo/late.tiff", "centre-c")
    s3.upload(folder / "second", f"{archive}/in")
    second, _ = fall_due(service)
    changed = {key for key, _ in written().items() ^ before.items()}
    return SimpleNamespace(first=first, dropped=dropped, second=second, changed=changed)


def test_both_deployments_carry_the_options_given(service, archive):
    scheduled, ad_hoc = service.deployment("scheduled"), service.deployment("ad-hoc")
    expected = {
        "source": f"{archive}/in",
        "dest": f"{archive}/out",
        "settings": {"seed": 7, "engine": "inline"},
    }
    assert scheduled["parameters"] == ad_hoc["parameters"] == expected
    (timing,) = [schedule["schedule"] for schedule in scheduled["schedules"]]
    assert (timing["cron"], timing["timezone"]) == (RARELY, "Europe/Oslo")
    assert not ad_hoc["schedules"]


def test_the_yaml_file_describes_the_same_deployments(service):
    project = yaml.safe_load((PROJECT / "infra/prefect.yaml").read_text())
    for described in project["deployments"]:
        served = service.deployment(described["name"])
        limit = (
            served["global_concurrency_limit"]["limit"],
            served["concurrency_options"]["collision_strategy"],
        )
        assert limit == tuple(described["concurrency_limit"].values())
        assert (served["entrypoint"], served["description"]) == (
            described["entrypoint"],
            described["description"],
        )
        assert (served["work_pool_name"], served["job_variables"]) == tuple(described["work_pool"].values())
        assert served["pull_steps"] == project["pull"]


def test_the_api_needs_the_login_that_only_its_owner_can_read(service):
    assert httpx.post(f"{service.api.base_url}deployments/filter").status_code == 401
    assert (service.home / "stainops-login").stat().st_mode & 0o077 == 0


def test_a_scheduled_run_writes_what_a_run_without_prefect_does(nights, archive, tmp_path):
    assert nights.first["auto_scheduled"]
    run_here(f"{archive}/in", tmp_path, seed=7)
    assert contents(f"{archive}/out") == contents(tmp_path) != {}


def test_a_failed_slide_shows_in_the_state_and_in_an_artifact(service, nights):
    state = nights.first["state"]
    assert (state["type"], state["name"]) == ("FAILED", "SlidesFailed")
    assert state["message"].startswith("3 done, 0 rejected, 1 failed")
    (failure,) = service.artifact(nights.first, "failed-slides")
    assert failure["slide"] == "oslo/broken.svs"
    assert f"oslo/broken.svs: {failure['reason']}" in state["message"]
    assert service.artifact(nights.second, "failed-slides") == []
    (complaint,) = [log["message"] for log in service.of_run("logs", nights.first) if log["level"] >= 30]
    assert complaint == f"oslo/broken.svs failed: {failure['reason']}"


def test_a_run_that_falls_due_during_another_is_dropped(nights):
    assert "concurrency limit" in nights.dropped["state"]["message"]
    assert nights.dropped["run_count"] == 0


def test_the_next_run_processes_only_the_slide_added_since(nights):
    assert nights.second["auto_scheduled"]
    assert nights.second["state_type"] == "COMPLETED"
    assert nights.second["state"]["message"] == "1 done, 0 rejected, 0 failed, 3 already finished"
    assert {key.partition(".zarr")[0] for key in nights.changed} == {"out/slides/oslo/late.tiff"}


def test_the_artifact_has_the_statistics_of_the_slides_table(service, nights, archive):
    oslo, overall = service.artifact(nights.second, "nmi-by-centre")
    assert (oslo["centre"], oslo["slides"], overall["centre"]) == ("oslo", 4, "all centres")
    for when in ("before", "after"):
        nmi = [row[f"nmi_{when}"] for row in table(f"{archive}/out").values()]
        assert oslo[f"nmi_{when}_mean"] == pytest.approx(np.mean(nmi))
        assert oslo[f"nmi_{when}_cv"] == pytest.approx(np.std(nmi, ddof=1) / np.mean(nmi))


def test_there_is_a_task_for_each_stage_and_none_for_a_slide(service, nights):
    tasks = eventually(lambda: (found := service.of_run("task_runs", nights.first))[2:] and found)
    names = sorted(task["name"].rpartition("-")[0] for task in tasks)
    assert names == ["discover", "estimate and apply", "summarize"]


def test_drift_is_a_warning_and_an_event(service, nights):
    def warnings(run):
        logs = service.of_run("logs", run)
        return [log["message"] for log in logs if log["level"] == 30 and "drifted" in log["message"]]

    assert eventually(lambda: warnings(nights.second), 30)[0].startswith("centre oslo has drifted")
    assert not warnings(nights.first)
    events = eventually(lambda: service.events("stainops.centre.drifted"), 30)
    for event in events:
        assert event["resource"]["prefect.resource.id"] == "stainops.centre.oslo"
        assert f"prefect.flow-run.{nights.second['id']}" in str(event["related"])
        assert event["payload"]["shift"] > event["payload"]["limit"]
        assert (event["payload"]["new_slides"], event["payload"]["earlier_slides"]) == (1, 3)


@pytest.fixture(scope="module")
def second(service, tmp_path_factory):
    """`stainops serve` for another archive, and a run of it that is requested while DEST is busy."""
    folder = tmp_path_factory.mktemp("second")
    (folder / "flows.py").write_text("raise ImportError('this is the user\\'s own')")
    put_slide(folder / "in/a.tiff")
    (folder / "cohort.csv").write_text("slide,label\na.tiff,tumour\n")
    settings = {"method": "macenko", "table": "cohort.csv"}
    (folder / "in/*[b](c)*.svs").touch()
    command = ["stainops", "serve", "in", "York", f"--cron={RARELY}", "--seed=3", "--engine=inline"]
    (folder / "encoders.py").write_text(ENCODERS)
    command += ["--encoder=encoders:tiny", "--layout=stamp"] if find_spec("torch") else ["--tiles"]
    with started(folder / "log", *command, cwd=folder, env=service.environment):
        scheduled, ad_hoc = re.findall(r"stainops/(\S+-york-\w+)", (folder / "log").read_text())
        with Lease(Location.parse(str(folder / "York"))):
            run = service.request_run(
                ad_hoc, parameters={"settings": settings, "tiles": {"size": 100}}
            ).json()
            eventually(lambda: "Waiting for another run" in (folder / "log").read_text())
        return SimpleNamespace(scheduled=scheduled, run=service.ended(run), dest=folder / "York")


def test_a_second_archive_has_a_schedule_and_a_queue_of_its_own(service, archive, second):
    first, other = service.deployment("scheduled"), service.deployment(second.scheduled)
    assert (first["parameters"]["dest"], other["parameters"]["dest"]) == (f"{archive}/out", str(second.dest))
    assert [schedule["active"] for schedule in (*first["schedules"], *other["schedules"])] == [True, True]
    assert first["work_queue_name"] != other["work_queue_name"] == second.run["work_queue_name"]


def test_a_run_waits_for_its_turn_and_keeps_the_settings_that_it_does_not_give(second):
    assert second.run["state"]["message"].startswith("1 done")
    recipe = json.loads((second.dest / "dataset.json").read_text())["settings"]
    assert (recipe["method"], recipe["seed"]) == ("macenko", 3)
    assert table(second.dest)["a.tiff"]["label"] == "tumour"


def test_a_run_goes_on_to_tiles_and_features(second):
    assert pd.read_parquet(second.dest / "tiles.parquet")["size"].tolist() == [100] * 12
    pytest.importorskip("torch")
    with h5py.File(second.dest / "features/tiny-stamp/a.tiff.h5") as bag:
        assert len(bag["feats"]) == 12


def test_a_name_that_looks_like_markdown_is_shown_as_code(service, second):
    assert [row["slide"] for row in service.artifact(second.run, "failed-slides")] == ["` *[b](c)*.svs `"]


@pytest.fixture
def stuck(service, s3, bucket, tmp_path, engine):
    """A run that is waiting on a write, and the processes of that run."""
    put_slide(tmp_path / "a.tiff")
    s3.upload(tmp_path, f"{bucket}/in")
    writing, released = threading.Event(), threading.Event()

    def hold_up_the_pixels(method, path):
        if method == "PUT" and "/normalized/0/c/" in path:
            writing.set()
            released.wait(300)

    with proxy_to(s3) as proxy:
        proxy.before = hold_up_the_pixels
        try:
            run = service.request_run(
                parameters={
                    "source": f"{bucket}/in",
                    "dest": f"{bucket}/out",
                    "settings": {"engine": engine},
                },
                job_variables={"env": {"AWS_ENDPOINT_URL": proxy.endpoint}},
            ).json()
            assert writing.wait(300)
            driver = psutil.Process(int(service.ask("GET", f"flow_runs/{run['id']}")["infrastructure_pid"]))
            assert bool(titled(driver, "ray::dask")) == (engine == "ray")
            yield run, [driver, *driver.children(recursive=True)]
        finally:
            released.set()


def is_leased(dest):
    (lease,) = Location.parse(f"{dest}/ledger/lease").entries()
    return lease.size > 0


@pytest.mark.parametrize("engine", ["ray"])
def test_cancelling_leaves_no_process_and_frees_the_dataset(service, stuck, bucket):
    run, family = stuck
    assert is_leased(f"{bucket}/out")
    service.ask("POST", f"flow_runs/{run['id']}/set_state", state={"type": "CANCELLING"})
    assert service.ended(run)["state_type"] == "CANCELLED"
    eventually(lambda: not alive(family), 40)
    assert not is_leased(f"{bucket}/out")


@pytest.mark.parametrize(
    "parameters",
    [
        {"source": f"s3://key:{PASSWORD}@slides"},
        {"dest": "s3://key:hunter2@datasets"},
        {"settings": {"table": "https://127.0.0.1/cohort.csv?token=hunter2"}},
        {"settings": {"table": ["a.csv", f"s3://key:{PASSWORD}@tables/b.csv"]}},
        {"settings": {"address": f"me:{PASSWORD}@127.0.0.1:6379"}},
    ],
)
def test_the_server_makes_no_run_of_a_url_with_a_password(service, parameters):
    answer = service.request_run(parameters=parameters)
    assert answer.status_code == 409
    assert "must not hold credentials" in answer.text
    assert not service.remembers("hunter2")


def test_called_from_python_the_flow_says_why_it_cannot_start_and_gives_no_password_away(service, s3):
    script = f"""
from flows.normalize import normalize_archive
from stainops.errors import SetupError
from stainops.settings import Settings

for flow in normalize_archive, normalize_archive.with_options(retries=1):
    try:
        flow("in", "out", Settings(table="s3://key:{PASSWORD}@tables/cohort.csv"))
    except SetupError as error:
        print(error)
state = normalize_archive("s3://slides", "s3://datasets/main", return_state=True)
print(state.name, state.message)
"""
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        endpoint = {"AWS_ENDPOINT_URL": f"http://me:hunter2@127.0.0.1:{deaf.getsockname()[1]}"}
        environment = os.environ | service.environment | s3.environment | endpoint
        result = subprocess.run(
            [sys.executable, "-c", script], cwd=PROJECT, env=environment, capture_output=True, text=True
        )
    first, second, third = result.stdout.splitlines()
    assert (
        first == second == "table must not hold credentials or a query; set them in the worker's environment"
    )
    assert third.startswith("CouldNotStart ")
    assert "endpoint" in third
    assert "hunter2" not in result.stdout + result.stderr
    assert service.remembers("CouldNotStart")
    assert not service.remembers("hunter2")


def test_the_storage_keys_never_reach_prefect(service, nights, s3):
    assert service.remembers("oslo/late.tiff")
    assert not service.remembers(s3.key)
    assert not service.remembers(s3.secret)


# This one comes last, because it ends the service that the others share.
@pytest.mark.parametrize("engine", ["inline"])
def test_stopping_the_service_ends_its_run_and_leaves_no_process(service, stuck, bucket):
    family = service.process.children(recursive=True)
    service.process.terminate()
    assert service.process.wait(90) == 0
    eventually(lambda: not alive(family), 5)
    assert not is_leased(f"{bucket}/out")
    with closing(sqlite3.connect(service.home / "prefect.db")) as database:
        states = database.execute("SELECT state_type FROM flow_run WHERE id = ?", [stuck[0]["id"]]).fetchall()
    assert states == [("CRASHED",)]
