"""Processes die at chosen moments: the proxy holds a request while the blow is struck."""

import json
import signal
import threading
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from stainops.storage import Location
from tests.support.archives import contents, put_long_slide, put_slide, table
from tests.support.commands import alive, finish, stainops, start, titled, wait_until

IN_FLIGHT = 2  # blocks, with one CPU and object storage


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return processes


def blocks_written(proxy):
    return Counter(r.path for r in proxy.requests if r.method == "PUT" and "/normalized/0/c/" in r.path)


def test_a_run_survives_the_death_of_an_actor_and_of_its_workers(undisturbed, places, proxy):
    victims = {("GET", "in/long.tiff"): "ray::Estimator", ("PUT", "normalized/0/c/0/0/4"): "ray::dask"}
    killed = []

    def strike(method, path):
        for moment in [moment for moment in victims if method == moment[0] and path.endswith(moment[1])]:
            killed.append(kill(titled(run, victims.pop(moment))))

    proxy.before = strike
    run = start("run", *places, "--workers", 1)
    finish(run)
    assert len(killed) == 2
    assert all(killed)
    assert contents(places[1]) == undisturbed[1]
    written = blocks_written(proxy)
    assert written.total() - len(written) <= IN_FLIGHT


def test_a_run_killed_again_and_again_ends_as_an_undisturbed_one(undisturbed, places, proxy, deaf):
    def killed_at(moment):
        family = []

        def strike(method, path):
            if method == "PUT" and path.endswith(moment) and not family:
                family.extend([run, *run.children(recursive=True)])
                kill(family)
                raise ConnectionResetError  # the write never arrives

        proxy.before = strike
        run = start("run", *places, "--workers", 1)
        finish(run, -signal.SIGKILL)
        wait_until(lambda: not alive(family))
        return json.loads(stainops("status", places[1], "--json").stdout)["counts"]

    assert killed_at("plan.json")["pending"] == 2
    assert killed_at("normalized/0/c/0/0/5")["pending"] >= 1
    assert killed_at("long.tiff.zarr/zarr.json")["pending"] >= 1
    assert killed_at("slides.parquet") == {"done": 2, "rejected": 0, "failed": 0, "pending": 0}

    proxy.before = lambda method, path: None
    stainops("run", *places, "--address", deaf)  # only the tables are left, so no cluster is needed
    assert contents(places[1]) == undisturbed[1]
    assert [row["status"] for row in table(places[1]).values()] == ["done", "done"]
    written = blocks_written(proxy)
    assert written.total() - len(written) <= IN_FLIGHT + 1  # and the small slide, if it was under way


def test_slides_that_crash_or_hang_their_workers_fail_alone(places, proxy, s3, tmp_path):
    put_slide(tmp_path / "crashes.tiff")
    put_slide(tmp_path / "hangs.tiff")
    s3.upload(tmp_path, places[0])
    tries, ended = Counter(), threading.Event()

    def sabotage(method, path):
        if path.endswith("in/crashes.tiff"):
            tries["crashes"] += 1
            kill(titled(run, "ray::Estimator"))
        elif path.endswith("hangs.tiff.zarr/normalized/0/c/0/0/0"):
            tries["hangs"] += 1
            ended.wait(100)

    proxy.before = sabotage
    run = start("run", *places, "--workers", 1, "--task-timeout", 12)
    finish(run, 1)
    ended.set()
    assert tries == {"crashes": 3, "hangs": 3}
    reasons = {slide_id: row["reason"] for slide_id, row in table(places[1]).items()}
    lost = "its worker crashed, ran out of memory or hung, 3 times"
    assert reasons == {"crashes.tiff": lost, "hangs.tiff": lost, "long.tiff": None, "small.tiff": None}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_driver_leaves_no_process(tmp_path, stop):
    put_long_slide(tmp_path / "in/0.tiff", 2)
    for number in range(1, 200):
        (tmp_path / f"in/{number}.tiff").hardlink_to(tmp_path / "in/0.tiff")
    run = start("run", tmp_path / "in", tmp_path / "out", "--workers", 1)
    wait_until(lambda: (tmp_path / "out/slides/0.tiff.zarr/zarr.json").exists())
    family = run.children(recursive=True)
    run.send_signal(stop)
    ended = finish(run, 128 + stop)
    assert "Traceback" not in ended.stderr
    wait_until(lambda: not alive(family), 20)
    assert (tmp_path / "out/ledger/lease/1").stat().st_size == 0


def test_two_runs_started_together_leave_the_dataset_correct(undisturbed, places, proxy):
    for run in [start("run", *places, "--workers", 1) for _ in range(2)]:
        finish(run)
    assert contents(places[1]) == undisturbed[1]
    assert set(blocks_written(proxy).values()) == {1}
    assert len(table(places[1])) == 2
    assert Location.parse(f"{places[1]}/report.html").entry()
