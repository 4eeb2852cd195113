#!/bin/bash
# One run on several machines, which goes on after a dead rank, a pre-emption or the time limit.
#
#   sbatch examples/slurm.sh runs/big moe --data 's3://bucket/text/*.parquet' --layout.shard 4 --layout.expert 8
#
# The first argument is the run folder, on a disk that the machines share. The rest goes to `treadle train`.
#
#SBATCH --job-name=treadle
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
# Ten minutes before the time limit the ranks get SIGTERM, and so save and stop.
#SBATCH --signal=TERM@600
set -u

run=$1
shift
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=540 # torchrun would otherwise kill ranks that are saving after 30 seconds
head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
started=$(mktemp)

# Slurm signals this script itself only to end the job. It requeues one that it pre-empted, and not one that was cancelled.
ending=false
trap 'ending=true' TERM

srun torchrun \
    --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node gpu --max-restarts 3 \
    --rdzv-backend c10d --rdzv-endpoint "$head:29500" --rdzv-id "$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}" \
    -m treadle train "$@" --out "$run"
status=$?

# torchrun exits 1 after any signal, so the outcome is read from the summary that this attempt wrote.
if [[ $run/summary.json -nt $started ]] && grep -q '"status": "interrupted"' "$run/summary.json"; then
    status=143 # 128 plus SIGTERM, as treadle's own: a job that depends on this one must not start yet
    $ending || scontrol requeue "$SLURM_JOB_ID"
fi
rm -f "$started"
exit $status
