"""The commands, as a user types them."""

import json
import os
import signal
import sys
from contextlib import suppress
from ipaddress import ip_address

import psutil
import pytest
from scipy.stats import variation

from stainops.cli import main
from stainops.storage import Location
from tests.support.archives import contents, put_slide, table
from tests.support.commands import finish, stainops, start, titled, wait_until
from tests.support.datasets import run_here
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


@pytest.mark.slow
def test_on_one_cpu_a_run_listens_on_loopback_and_contacts_only_its_storage(places, tmp_path, monkeypatch):
    (scratch := tmp_path / ("scratch" * 8)).mkdir()  # as Slurm makes it: too long a path for a socket
    monkeypatch.setenv("TMPDIR", str(scratch))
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


@pytest.mark.slow
def test_real_slides_go_from_bucket_to_bucket_as_they_do_inline(data, s3, bucket, tmp_path):
    (tmp_path / "slides").mkdir()
    for path in data.glob("slides/*.svs"):
        (tmp_path / "slides" / path.name).symlink_to(path)
    for centre in sorted(data.glob("centres/*")):
        (tmp_path / centre.name).mkdir()
        (tmp_path / centre.name / (crop := min(centre.iterdir())).name).symlink_to(crop)
    s3.upload(tmp_path, f"{bucket}/in")
    output = stainops("run", f"{bucket}/in", f"{bucket}/out")
    run_here(f"{bucket}/in", tmp_path / "inline")

    assert contents(f"{bucket}/out") == contents(tmp_path / "inline")
    rows = table(f"{bucket}/out").values()
    assert [row["status"] for row in rows] == ["done"] * 14
    assert "all centres" in output.stdout
    assert "NMI of slides, 2 slides" in output.stderr
    crops = [row for row in rows if row["centre"] != "slides"]
    before, after = (variation([row[column] for row in crops]) for column in ("nmi_before", "nmi_after"))
    assert after <= before / 2


@pytest.fixture
def command(monkeypatch, capsys):
    """Call the program's `main` in this process, and return what it printed."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["stainops", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return printed

    return call


def test_failures_show_in_the_exit_status_and_in_status(command, tmp_path):
    put_slide(tmp_path / "in/[bold]good.tiff")
    (tmp_path / "in/[red]empty.svs").touch()
    out = tmp_path / "out"
    assert "[red]empty.svs failed" in command("run", tmp_path / "in", out, "--engine=inline", status=1).out
    assert "[red]empty.svs" in command("status", out, status=1).out
    status = json.loads(command("status", out, "--json", status=1).out)
    assert {"done": 1, "rejected": 0, "failed": 1, "pending": 0}.items() <= status["counts"].items()
    assert "empty" in status["failed"][0]["reason"]
    (out / "report.html").unlink()
    command("report", out)
    assert "[red]empty.svs" in (out / "report.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["run", "empty", "out"], "no slides"),
        (["run", "in", "in/a.tiff/out"], "cannot write"),
        (["run", "in", "out", "--mpp", "-1"], "mpp"),
        (["run", "in", "out", "--address", "{deaf}"], "cannot use the Ray cluster"),
        (["run", "in", "out", "--address", "http://{deaf}"], "that is its dashboard"),
        (["status", "in"], "not a stainops dataset"),
        (["serve", "in", "out", "--reference=s3://key:hunter2@slides/a.svs"], "must not hold credentials"),
    ],
)
def test_what_cannot_start_exits_2_with_one_line(command, tmp_path, monkeypatch, arguments, cause, deaf):
    put_slide(tmp_path / "in/a.tiff")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    lines = command(*(argument.format(deaf=deaf) for argument in arguments), status=2).err.splitlines()
    [error] = [line for line in lines if " INFO " not in line]
    assert cause in error
    assert "hunter2" not in error


@pytest.mark.skipif(not MINIO, reason="moto accepts any key")
def test_a_wrong_key_exits_2_and_is_not_printed(command, bucket, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "hunter2")
    [error] = command("run", f"{bucket}/in", f"{bucket}/out", status=2).err.splitlines()
    assert "key" in error
    assert "hunter2" not in error


def test_fit_prints_a_profile(command, tmp_path):
    profile = json.loads(command("fit", put_slide(tmp_path / "a.tiff"), "--method", "macenko").out)
    assert (profile["method"], len(profile["matrix"]), len(profile["p99"])) == ("macenko", 3, 2)
