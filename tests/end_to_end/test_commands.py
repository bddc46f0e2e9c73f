"""The commands, as a user types them."""

import json
import os
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest
from scipy.stats import variation

from stainops.storage import Location
from tests.support.archives import put_slide, table
from tests.support.commands import finish, stainops, start, titled, wait_until
from tests.support.s3 import MINIO

# Loaded by every Python process of a run. It notes, and prevents, any connection off this machine.
WATCH_SOCKETS = """
import os, sys

def audit(event, arguments):
    host = None
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host is not None:
        with open(os.environ["HOSTS_CONTACTED"], "a") as log:
            print(host, file=log)
        if host not in ("127.0.0.1", "::1", "localhost"):
            raise OSError("not loopback")

sys.addaudithook(audit)
"""


def test_importing_the_package_loads_no_engine():
    script = "import stainops, sys; stainops.fit; stainops.TileDataset; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ray", "dask", "prefect", "torch"} & set(loaded)


def test_on_one_cpu_a_run_listens_on_loopback_and_contacts_only_its_storage(places, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(WATCH_SOCKETS)
    for name in ("RAY_USAGE_STATS_ENABLED", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name)
    env = {"PYTHONPATH": str(tmp_path), "HOSTS_CONTACTED": str(tmp_path / "hosts"), "HOME": str(tmp_path)}
    run = start("run", *places, "--workers", 1, "--reference", "cohort", env=env)
    wait_until(lambda: titled(run, "ray::dask"))
    listening = set()
    for process in [run, *run.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            listening |= {c.laddr.ip for c in process.net_connections("tcp") if c.status == "LISTEN"}
    output = finish(run)

    assert listening
    assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert set((tmp_path / "hosts").read_text().split()) - {"localhost", "::1"} == {"127.0.0.1"}
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in output.stdout + output.stderr
    manifest = json.loads(Location.parse(f"{places[1]}/dataset.json").read())
    assert manifest["reference"]["p99"] == table(places[1])[manifest["reference_origin"]]["p99"]


def test_real_slides_go_from_bucket_to_bucket_and_their_nmi_converges(data, s3, bucket, tmp_path):
    (tmp_path / "slides").mkdir()
    for path in data.glob("slides/*.svs"):
        (tmp_path / "slides" / path.name).symlink_to(path)
    for folder in (data / "centres", tmp_path):
        s3.upload(folder, f"{bucket}/in")
    output = stainops("run", f"{bucket}/in", f"{bucket}/out")

    rows = table(f"{bucket}/out").values()
    assert [row["status"] for row in rows] == ["done"] * 26
    assert "all centres" in output.stdout
    assert "NMI of G9, 5 slides" in output.stderr
    crops = [row for row in rows if row["centre"] != "slides"]
    before, after = (variation([row[column] for row in crops]) for column in ("nmi_before", "nmi_after"))
    assert after <= before / 2


def test_failures_show_in_the_exit_status_and_in_status(tmp_path):
    put_slide(tmp_path / "in/[bold]good.tiff")
    (tmp_path / "in/[red]empty.svs").touch()
    assert "[red]empty.svs failed" in stainops("run", tmp_path / "in", tmp_path / "out", status=1).stdout
    assert "[red]empty.svs" in stainops("status", tmp_path / "out", status=1).stdout
    status = json.loads(stainops("status", tmp_path / "out", "--json", status=1).stdout)
    assert status["counts"] == {"done": 1, "rejected": 0, "failed": 1, "pending": 0}
    assert "empty" in status["failed"][0]["reason"]
    (tmp_path / "out/report.html").unlink()
    stainops("report", tmp_path / "out")
    assert "[red]empty.svs" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "empty", "out"], "no slides"),
        (["run", "in", "in/a.tiff/out"], "cannot write"),
        (["run", "in", "out", "--mpp", "-1"], "mpp"),
        (["run", "in", "out", "--address", "{deaf}"], "cannot use the Ray cluster"),
        (["status", "in"], "not a stainops dataset"),
    ],
)
def test_what_cannot_start_exits_2_with_one_line(tmp_path, arguments, cause, deaf):
    arguments = [argument.format(deaf=deaf) for argument in arguments]
    put_slide(tmp_path / "in/a.tiff")
    (tmp_path / "empty").mkdir()
    lines = stainops(*arguments, status=2, cwd=tmp_path).stderr.splitlines()
    [error] = [line for line in lines if " INFO " not in line]
    assert cause in error


@pytest.mark.skipif(not MINIO, reason="moto accepts any key")
def test_a_wrong_key_exits_2_and_is_not_printed(places):
    [error] = stainops("run", *places, status=2, env={"AWS_SECRET_ACCESS_KEY": "hunter2"}).stderr.splitlines()
    assert "check the credentials" in error
    assert "hunter2" not in error


def test_fit_prints_a_profile(tmp_path):
    profile = json.loads(stainops("fit", put_slide(tmp_path / "a.tiff"), "--method", "macenko").stdout)
    assert (profile["method"], len(profile["matrix"]), len(profile["p99"])) == ("macenko", 3, 2)
