"""The body of the batch script, without Slurm: two loopback addresses stand for the nodes. Ray is real."""

import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from stainops.storage import Location
from stainops.store.lease import Lease
from tests.support.archives import contents
from tests.support.commands import alive, finish, titled, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        {name for name, stats in psutil.net_if_stats().items() if stats.isup} != {"lo"},
        reason="its Ray listens on every interface, so it needs a network with only loopback",
    ),
]

# srun runs its command once on each node, and passes on a signal. On one machine, nodes must start in turn.
# As in Slurm 22.05, it takes the number of CPUs only from its own arguments.
SRUN = """#!/usr/bin/env bash
[[ " $* " == *" --cpus-per-task=$SLURM_CPUS_PER_TASK "* ]] || exit 1
while [[ $1 == --* ]]; do shift; done
trap 'kill $(jobs -p); wait; exit' TERM
for node in ${SLURM_JOB_NODELIST//,/ }; do
  started=$(grep -c "Ray runtime started" "$LOG")
  "$@" --node-ip-address="$node" &
  while (($(grep -c "Ray runtime started" "$LOG") == started)); do sleep 0.2; done
done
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
    log = tmp_path / "log"
    with log.open("w") as output:
        environment = os.environ | allocation | {"LOG": str(log), "PYTHONUNBUFFERED": "1"}
        job = psutil.Popen(command, env=environment, stdout=output, stderr=subprocess.STDOUT)
    try:
        with Lease(Location.parse(str(tmp_path / "out"))):  # the run waits until the cluster is whole
            wait_until(lambda: log.read_text().count("Ray runtime started") == 3 or job.poll() is not None)
            assert job.poll() is None, log.read_text()
            family = job.children(recursive=True)
        wait_until(lambda: titled(job, "ray::Estimator"))
        finish(job)
    finally:
        if job.poll() is None:
            job.terminate()
    assert contents(tmp_path / "out") == undisturbed[1]
    wait_until(lambda: not alive(family), 30)
