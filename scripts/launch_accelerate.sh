#!/usr/bin/env bash
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=launch_common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

usage() {
    cat <<'EOF'
Usage: launch_accelerate.sh --config ds.json --gpus-per-node N [OPTIONS] -- COMMAND [ARGS...]

Validates the config, checks the cluster and runs COMMAND under `accelerate launch`. Run it on every node.
--config is a DeepSpeed JSON or an accelerate YAML. accelerate hands it to COMMAND, which needs no --deepspeed here.
These options override the YAML's sizes and addresses, so one file serves every node.

EOF
    size_usage
}

own_option() { size_option "$@"; }

parse_options "$@"
settle_sizes
case ${config,,} in
    *.yaml | *.yml) config_args=(--config_file "$config") ;;
    *) config_args=(--use_deepspeed --deepspeed_config_file "$config") ;;
esac
launcher=(
    "$python" -m accelerate.commands.launch "${config_args[@]}" --deepspeed_multinode_launcher standard
    --num_machines "$nodes" --machine_rank "$node_rank" --num_processes "$world_size"
    --main_process_ip "$master_addr" --main_process_port "$master_port"
    --same_network --rdzv_backend static --rdzv_conf "timeout=$timeout"
    "${launcher_args[@]}" --module "$guard"
)
launch
