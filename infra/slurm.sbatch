#!/usr/bin/env bash
# One run on a Ray cluster that spans a Slurm allocation. With `stainops` and `ray` on the PATH:
#   sbatch --nodes=8 infra/slurm.sbatch SOURCE DEST [OPTION...]
# If the job runs out of time, submit it again: what is finished stays finished.
#
#SBATCH --job-name=stainops
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --mem-per-cpu=3G
#SBATCH --time=12:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Other jobs share the nodes and the network, so the port and the token are this job's own.
port=$((20000 + SLURM_JOB_ID % 10000))
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p) # where this script runs
head=$(python3 -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$first")
RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
# What stainops.engine.cluster gives the workers of an embedded cluster.
export OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1
export MALLOC_ARENA_MAX=1 MALLOC_TRIM_THRESHOLD_=536870912 MALLOC_MMAP_THRESHOLD_=33554432

folder=$(mktemp -d /tmp/ray-XXXXXX) # not in TMPDIR, which is often too long a path for Ray's sockets
node=(--block --object-store-memory=536870912 --disable-usage-stats
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0)

stop() {
  trap '' TERM INT
  for job in $(jobs -p | tac); do # the run first, so that it frees DEST while Ray is still there
    kill "$job" 2>/dev/null || true
    wait "$job" || true
  done
  rm -rf "$folder"
}
trap stop EXIT
trap 'exit 143' TERM INT

# The head takes no work. Unless its home folder has this file, it probes cloud metadata addresses.
echo '{}' >"$folder/ray_bootstrap_config.yaml"
PYTHONUSERBASE=${PYTHONUSERBASE:-$HOME/.local} HOME=$folder ray start --head "${node[@]}" \
  --node-ip-address="$head" --port="$port" --temp-dir="$folder" --num-cpus=0 --num-gpus=0 --include-dashboard=false &
until [[ -e $folder/ray_current_cluster ]]; do
  kill -0 $! && sleep 1 || exit 2
done

# From Slurm 22.05 to 23.02, srun does not inherit --cpus-per-task, and would give each node one core.
cpus=${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}
srun --ntasks-per-node=1 --cpus-per-task="$cpus" --kill-on-bad-exit=0 \
  ray start --address="$head:$port" "${node[@]}" --num-cpus="$cpus" &

stainops run "$@" --address="$head:$port" &
run=$!
while kill -0 $run 2>/dev/null; do
  if (($(jobs -pr | wc -l) < 3)) && kill -0 $run 2>/dev/null; then
    echo "Ray's head or all of its workers have stopped" >&2
    exit 1
  fi
  sleep 1
done
wait $run
