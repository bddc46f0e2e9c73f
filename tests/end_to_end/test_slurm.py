"""The body of the batch script, without Slurm: two loopback addresses stand for the nodes. Ray is real."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.support.archives import contents
from tests.support.commands import alive, finish, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        {name for name, stats in psutil.net_if_stats().items() if stats.isup} != {"lo"},
        reason="its Ray listens on every interface, so it needs a network with only loopback",
    ),
]

# srun runs its command once on each node, and passes on a signal.
SRUN = """#!/usr/bin/env bash
while [[ $1 == --* ]]; do shift; done
for node in ${SLURM_JOB_NODELIST//,/ }; do "$@" --node-ip-address="$node" & done
trap 'kill $(jobs -p); wait' TERM
wait
"""
SCONTROL = """#!/usr/bin/env bash
[[ "$1 $2" == "show hostnames" ]] && tr , '\\n' <<<"$3"
"""


def test_the_batch_script_runs_on_its_nodes_and_leaves_nothing_behind(undisturbed, tmp_path, pytestconfig):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (scratch := tmp_path / ("scratch" * 8)).mkdir()
    allocation = {
        "SLURM_JOB_ID": "4711",
        "SLURM_JOB_NODELIST": "127.0.0.2,127.0.0.3",
        "SLURM_CPUS_PER_TASK": "1",
        "TMPDIR": str(scratch),
        "PATH": os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]]),
    }
    command = [pytestconfig.rootpath / "infra/slurm.sbatch", undisturbed[0], tmp_path / "out"]
    with (tmp_path / "log").open("w") as log:
        job = psutil.Popen(command, env=os.environ | allocation, stdout=log, stderr=subprocess.STDOUT)
    try:
        wait_until(lambda: any(tmp_path.glob("out/slides/*/zarr.json")) or job.poll() is not None)
        assert job.poll() is None, (tmp_path / "log").read_text()
        family = job.children(recursive=True)
        assert [member.name() for member in alive(family)].count("raylet") == 3  # with the head's
        finish(job)
    finally:
        if job.poll() is None:
            job.terminate()
    assert contents(tmp_path / "out") == undisturbed[1]
    wait_until(lambda: not alive(family), 30)
