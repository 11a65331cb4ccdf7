#!/usr/bin/env bash
# Run with a stand-in for srun, but NEVER QUEUED on Slurm. With weakshot's environment active:
#   sbatch docs/deploy/weakshot.sbatch run --web /shared/web --out /shared/runs/first --finetune
#SBATCH --job-name=weakshot
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -euo pipefail

# Jobs may share a node, so the kernel picks every port, where Ray would take fixed ones.
read -r port client_port < <(python -c 'import socket
held = [socket.create_server(("", 0)) for _ in range(2)]
print(*(own.getsockname()[1] for own in held))')
# Others share the network too. The token reaches the nodes through srun's environment.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ws$SLURM_JOB_ID

head=$(hostname --short)
address=$(hostname --ip-address | cut -d' ' -f1):$port
ray_start=(
  ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" --num-gpus="$SLURM_GPUS_ON_NODE"
  --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0
)
step=(srun --overlap --cpus-per-task="$SLURM_CPUS_PER_TASK" --kill-on-bad-exit=0)

wait_for_nodes() {
  local count='import ray, sys; ray.init(sys.argv[1]); sys.exit(len(ray.nodes()) < int(sys.argv[2]))'
  until python -c "$count" "$address" "$1" &>/dev/null; do
    ((SECONDS < 600)) || { echo "Ray has fewer than $1 nodes after 10 minutes." >&2; exit 1; }
    sleep 2
  done
}

# Every node has GPUs, so the head is a worker too. Slurm ends these steps with the job.
"${step[@]}" --nodes=1 --ntasks=1 --nodelist="$head" "${ray_start[@]}" --head --port="$port" \
  --include-dashboard=false --ray-client-server-port="$client_port" &
wait_for_nodes 1
if ((SLURM_JOB_NUM_NODES > 1)); then
  others=$((SLURM_JOB_NUM_NODES - 1))
  "${step[@]}" --nodes="$others" --ntasks="$others" --exclude="$head" \
    "${ray_start[@]}" --address="$address" &
  wait_for_nodes "$SLURM_JOB_NUM_NODES"
fi

weakshot "$@" --address "$address" &
command=$!
# Only this shell gets the warning, so Ray stays up while the run checkpoints.
trap 'kill -TERM "$command"; wait "$command" || true; scontrol requeue "$SLURM_JOB_ID"; exit 143' USR1
wait "$command"
