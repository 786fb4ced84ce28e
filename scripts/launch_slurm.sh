#!/usr/bin/env bash
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
if [[ ! -f $here/launch_common.sh && -n ${SLURM_JOB_ID:-} ]]; then
    # sbatch runs a copy of this file from its spool folder. The job's record has the original's path, then its arguments.
    submitted=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=//p')
    while [[ ! -f $submitted && $submitted == *" "* ]]; do submitted=${submitted% *}; done
    here=$(dirname "$(readlink -f "$submitted")")
fi
# shellcheck source-path=SCRIPTDIR source=launch_common.sh
source "$here/launch_common.sh"

usage() {
    cat <<'EOF'
Usage: sbatch --nodes N --gpus-per-node G --ntasks-per-node G launch_slurm.sh --config ds.json [OPTIONS] -- COMMAND...

Validates the config, checks the cluster and runs COMMAND under srun, one task for each GPU. Give your partition, account
and time limit to sbatch. It also runs from your own batch script, or inside salloc. Here --master-addr defaults to the
first node, and --master-port to a port made from the job's number.

  --gpus-per-node N       ranks on each node (default: the job's GPUs on a node, or else its tasks on a node)
  --nodes N               how many of the job's nodes to use (default: all)
EOF
}

own_option() { [[ $1 != --node-rank ]] && size_option "$@"; }

mode=srun
nodes=${SLURM_JOB_NUM_NODES:-1}
node_rank=0
requested_gpus=${SLURM_GPUS_PER_NODE:-} # such as 8, or h100:8
gpus_per_node=${requested_gpus##*:}
gpus_per_node=${gpus_per_node:-${SLURM_GPUS_ON_NODE:-${SLURM_NTASKS_PER_NODE:-}}}
default_port=$((20000 + ${SLURM_JOB_ID:-0} % 1000)) # jobs may share a node

parse_options "$@"
[[ -n ${SLURM_JOB_ID:-} ]] || $dry_run || die "this is not a Slurm job: submit the script with sbatch; see --help"
if [[ -z $master_addr && -n ${SLURM_JOB_NODELIST:-} ]] && command -v scontrol >/dev/null; then
    master_addr=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
fi
if $dry_run; then
    master_addr=${master_addr:-FIRST_NODE}
fi
settle_sizes

cpu_args=()
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then # some versions of srun do not inherit it
    cpus=$((SLURM_CPUS_PER_TASK * ${SLURM_NTASKS_PER_NODE:-${SLURM_NTASKS:-$nodes} / nodes} / gpus_per_node))
    cpu_args=(--cpus-per-task $((cpus > 0 ? cpus : 1)))
fi
export MASTER_ADDR=$master_addr MASTER_PORT=$master_port
# The ranks stop each other. If srun did, its exit code would be that of the kill, and not of the failure.
launcher=(
    srun --nodes "$nodes" --ntasks "$world_size" --ntasks-per-node "$gpus_per_node" "${cpu_args[@]}"
    --distribution block --export ALL --kill-on-bad-exit=0 --wait 15 "${launcher_args[@]}" "$python" -m "$guard"
)
launch
