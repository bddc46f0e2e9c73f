"""Processes die at chosen moments: the proxy holds a request while the blow is struck."""

import signal
from collections import Counter

import pytest

from stainops.storage import Location
from tests.support.archives import contents, put_long_slide, table
from tests.support.commands import alive, finish, kill, stainops, start, titled, wait_until

pytestmark = pytest.mark.slow

IN_FLIGHT = 2  # blocks, with one CPU and object storage


def blocks_written(proxy):
    return Counter(r.path for r in proxy.requests if r.method == "PUT" and "/normalized/0/c/" in r.path)


def test_a_run_survives_the_death_of_an_actor_and_of_its_workers(undisturbed, places, proxy):
    victims = {("GET", "in/long.tiff"): "ray::Estimator", ("PUT", "normalized/0/c/0/0/4"): "ray::dask"}
    killed = []

    def strike(method, path):
        for moment in [moment for moment in victims if method == moment[0] and path.endswith(moment[1])]:
            if found := titled(run, victims[moment]):
                killed.append(victims.pop(moment))
                kill(found)

    proxy.before = strike
    run = start("run", *places, "--workers", 1)
    finish(run)
    assert killed == ["ray::Estimator", "ray::dask"]
    assert contents(places[1]) == undisturbed[1]
    written = blocks_written(proxy)
    assert written.total() - len(written) <= IN_FLIGHT


def test_a_run_killed_again_and_again_ends_as_an_undisturbed_one(undisturbed, places, proxy, deaf):
    def kill_at(moment):
        def strike(method, path):
            if method == "PUT" and path.endswith(moment):
                run.kill()
                raise ConnectionResetError  # the write never arrives

        proxy.before = strike
        run = start("run", *places, "--engine", "inline")
        finish(run, -signal.SIGKILL)

    for moment in ("plan.json", "normalized/0/c/0/0/5", "long.tiff.zarr/zarr.json", "slides.parquet"):
        kill_at(moment)

    proxy.before = lambda method, path: None
    stainops("run", *places, "--address", deaf)  # only the tables are left, so no cluster is needed
    assert contents(places[1]) == undisturbed[1]
    assert [row["status"] for row in table(places[1]).values()] == ["done", "done"]
    written = blocks_written(proxy)
    assert written.total() - len(written) <= 2  # the block that was cut short, and the top one


@pytest.mark.parametrize(
    ("engine", "victim", "blow", "status", "words"),
    [
        ("inline", None, signal.SIGINT, 130, "Stopping"),
        ("ray", None, signal.SIGTERM, 143, "Stopping"),
        ("ray", "raylet", signal.SIGKILL, 1, "raylet process has died"),
    ],
)
def test_a_run_that_is_cut_short_says_why_and_leaves_nothing(tmp_path, engine, victim, blow, status, words):
    put_long_slide(tmp_path / "in/0.tiff", 2)
    for number in range(1, 200):  # each a little different, so that none is another's duplicate
        (tmp_path / f"in/{number}.tiff").write_bytes((tmp_path / "in/0.tiff").read_bytes() + bytes(number))
    run = start("run", tmp_path / "in", tmp_path / "out", "--workers", 1, "--engine", engine)
    wait_until(lambda: (tmp_path / "out/slides/0.tiff.zarr/zarr.json").exists())
    family = run.children(recursive=True)
    next((child for child in family if child.name() == victim), run).send_signal(blow)
    wait_until(lambda: run.poll() is not None, 60)
    complaints = finish(run, status).stderr
    assert words in complaints
    assert "Traceback" not in complaints
    assert " failed" not in complaints
    wait_until(lambda: not alive(family), 30)
    assert (tmp_path / "out/ledger/lease/1").stat().st_size == 0


def test_two_runs_started_together_leave_the_dataset_correct(undisturbed, places, proxy):
    for run in [start("run", *places, "--engine", "inline") for _ in range(2)]:
        finish(run)
    assert contents(places[1]) == undisturbed[1]
    assert set(blocks_written(proxy).values()) == {1}
    assert len(table(places[1])) == 2
    assert Location.parse(f"{places[1]}/report.html").entry()
