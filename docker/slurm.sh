#!/usr/bin/env bash
# Start Ray on the job's nodes and run one command on it. From a clone on a shared disk, after `uv sync`:
#
#   sbatch docker/slurm.sh grpo recipe=gsm8k_8b logger.log_dir=results/gsm8k_8b
#
# Ten minutes before the time limit the run saves and stops. Submit it again to resume.
#SBATCH --job-name=nemo-rl
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:TERM@600
set -euo pipefail

export PATH="$PWD/.venv/bin:$PATH" RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL='' RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
head=$(getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 { print $1 }')
address=$head:6379

# Wait for so many live nodes, for up to ten minutes.
await_nodes() {
    local count="import ray; ray.init('$address'); raise SystemExit(sum(n['Alive'] for n in ray.nodes()) < $1)"
    SECONDS=0
    until timeout 60 python -c "$count" 2>/dev/null; do
        ((SECONDS < 600)) || { echo "Ray did not come up on $1 nodes." >&2; exit 1; }
        sleep 5
    done
}

# This script, and so the driver, runs on the first node. Slurm ends the steps when the script exits.
srun --nodes=1 --ntasks=1 --nodelist="${nodes[0]}" \
    ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --block &
await_nodes 1
for node in "${nodes[@]:1}"; do
    srun --nodes=1 --ntasks=1 --nodelist="$node" ray start --address="$address" --block &
done
await_nodes "${#nodes[@]}"

# With exec, Slurm's signal reaches the driver, and not Ray.
RAY_ADDRESS=$address exec nemo-rl "$@" "cluster.num_nodes=${#nodes[@]}"
