#!/usr/bin/env bash
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=launch_common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

usage() {
    cat <<'EOF'
Usage: launch_torchrun.sh --config ds.json --gpus-per-node N [OPTIONS] -- COMMAND [ARGS...]

Validates the config, checks the cluster and runs COMMAND under torchrun. Run it on every node.

EOF
    size_usage
}

own_option() { size_option "$@"; }

parse_options "$@"
settle_sizes
launcher=(
    "$python" -m torch.distributed.run --nnodes "$nodes" --node_rank "$node_rank" --nproc_per_node "$gpus_per_node"
    --master_addr "$master_addr" --master_port "$master_port" --rdzv_conf "timeout=$timeout"
    "${launcher_args[@]}" --module "$guard"
)
launch
