#!/usr/bin/env bash
# Run an experiment on a Ray cluster inside a Slurm job. Submit it from a checkout that every node sees:
#   sbatch --nodes 4 infra/slurm.sbatch experiments/hero_535b.py --gpus 32 --deadline 7 --prefix /shared/store
# On GB200 racks add `--gpus-per-node 4 --segment 16`, or Slurm may give nodes that form no whole NVLink domains.
# Ten minutes before the time limit, training saves and the job is queued again, until the experiment is done.
#SBATCH --job-name=marin
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export MARIN_PYTHON=${MARIN_PYTHON:-$PWD/.venv/bin/python}
port=${MARIN_RAY_PORT:-6379}
export RAY_ADDRESS=$SLURMD_NODENAME:$port
# On SIGTERM a Ray node drains, which is a gang's notice of preemption, and ends once it is idle or after this long.
export RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=480

# Only this user can read the folder, and so join the cluster.
MARIN_JOB_FOLDER=$(mktemp -d "${MARIN_SHARED_TMP:-$HOME}/.marin-job-XXXXXX")
export MARIN_JOB_FOLDER RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH=$MARIN_JOB_FOLDER/token
"$MARIN_PYTHON" -c 'import secrets; print(secrets.token_hex(32))' >"$RAY_AUTH_TOKEN_PATH"
ulimit -n "$(ulimit -Hn)"

# Slurm's own signals would reach the ranks too, so the notice travels as a file.
worker() {
    infra/with_domain.sh "$MARIN_PYTHON" infra/bare_ray.py start --block --address "$RAY_ADDRESS" \
        --num-cpus "$SLURM_CPUS_ON_NODE" --num-gpus "${SLURM_GPUS_ON_NODE:-0}" &
    while kill -0 $! 2>/dev/null && [ ! -e "$MARIN_JOB_FOLDER/notice" ]; do sleep 1; done
    kill -TERM $! 2>/dev/null
    wait
}
export -f worker

stop_cluster() {
    touch "$MARIN_JOB_FOLDER/notice"
    # A gang saves without its driver, whose objects would keep a node from becoming idle.
    kill -TERM "${driver:-}" 2>/dev/null || true
    wait "$workers" || true
    kill -TERM "$head" 2>/dev/null || true
    wait
    rm -r "$MARIN_JOB_FOLDER"
}

requeue() {
    trap - EXIT
    echo "The time limit is near: saving, then queueing again."
    stop_cluster
    scontrol requeue "$SLURM_JOB_ID"
    exit
}

# The head only supervises. It is a Ray node of its own, so that it outlasts the workers' draining.
RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=0 "$MARIN_PYTHON" infra/bare_ray.py start --block --head --port "$port" \
    --num-cpus 0 --num-gpus 0 --include-dashboard false --min-worker-port 20000 --max-worker-port 20999 &
head=$!
srun --ntasks-per-node 1 --cpu-bind none --kill-on-bad-exit=0 bash -c worker &
workers=$!
trap stop_cluster EXIT
trap requeue USR1

"$MARIN_PYTHON" - "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray

ray.init(logging_level="error")
deadline = time.monotonic() + 600
while (joined := sum(node["Alive"] for node in ray.nodes()) - 1) < int(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit(f"Only {joined} of {sys.argv[1]} nodes joined the Ray cluster. Their errors are above.")
    time.sleep(1)
PYTHON

"$MARIN_PYTHON" "$@" &
driver=$!
wait "$driver"
