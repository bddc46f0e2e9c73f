import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stainops.errors import SetupError, StainopsError, StorageError
from stainops.storage import Location
from stainops.store.lease import Lease


@pytest.fixture(params=["folder", "bucket"])
def root(request, tmp_path):
    return Location.parse(tmp_path if request.param == "folder" else request.getfixturevalue("bucket"))


def test_contenders_hold_it_one_at_a_time(root):
    counter = root / "counter"
    counter.write(b"0")

    def add_one(_):
        with Lease(root, silence=5):
            seen = int(counter.read())
            time.sleep(0.05)
            counter.write(b"%d" % (seen + 1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_one, range(4)))
    assert counter.read() == b"4"


def test_a_living_holder_is_not_displaced_however_long_it_works(root):
    with Lease(root, silence=1), pytest.raises(SetupError, match="another run"):
        Lease(root, silence=2, patience=2.5).__enter__()


def test_a_killed_holder_on_this_machine_is_succeeded_without_waiting(tmp_path):
    script = (
        "import os, sys; from stainops.storage import Location; from stainops.store.lease import Lease;"
        "Lease(Location.parse(sys.argv[1])).__enter__(); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script, tmp_path], check=False).returncode == -9
    with Lease(Location.parse(tmp_path), patience=0):
        assert [path.name for path in (tmp_path / "ledger/lease").iterdir()] == ["2"]


def test_a_silent_holder_elsewhere_is_succeeded(root):
    holder = {"host": "elsewhere", "pid": 1, "pid_space": "", "beat": "0"}
    (root / "ledger/lease/7").write(json.dumps(holder).encode())
    with Lease(root, silence=0.3):
        assert [entry.location.name for entry in (root / "ledger/lease").entries()] == ["8"]


def test_a_holder_waits_out_an_outage_but_not_for_ever(tmp_path):
    folder, away = tmp_path / "ledger/lease", tmp_path / "away"

    def cut_off():
        while folder.is_dir():  # a heartbeat may make it again
            shutil.rmtree(away, ignore_errors=True)
            folder.rename(away)
            folder.touch()

    with Lease(Location.parse(tmp_path), silence=0.4, patience=2) as lease:
        cut_off()
        time.sleep(0.3)
        with pytest.raises(StorageError, match="cannot be renewed"):
            lease.check()
        threading.Timer(0.2, folder.unlink).start()
        lease.check()
        assert (folder / "1").stat().st_size


def test_a_holder_that_was_displaced_finds_out(root):
    with Lease(root, silence=0.4) as lease:
        (root / "ledger/lease/2").write(b"")
        time.sleep(0.5)
        with pytest.raises(StainopsError, match="took over"):
            lease.check()


def test_a_store_that_ignores_conditional_writes_gives_nobody_the_lease(lax_bucket, lax_proxy):
    root, start = Location.parse(lax_bucket), threading.Barrier(2)
    with Lease(root):
        pass
    lax_proxy.dropped_headers.add("if-none-match")

    def contend(_):
        start.wait()
        with pytest.raises(SetupError, match="ignores conditional writes"), Lease(root, silence=2):
            pass

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(contend, range(2)))
    lax_proxy.dropped_headers.remove("if-none-match")
    with Lease(root, patience=0) as lease:
        assert not lease.has_waited
