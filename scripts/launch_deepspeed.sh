#!/usr/bin/env bash
set -euo pipefail
# shellcheck source-path=SCRIPTDIR source=launch_common.sh
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/launch_common.sh"

usage() {
    cat <<'EOF'
Usage: launch_deepspeed.sh --config ds.json --hostfile FILE [OPTIONS] -- COMMAND [ARGS...]

Validates the config, checks the cluster and runs COMMAND under DeepSpeed's launcher.
Run it once, and it reaches the nodes with pdsh and ssh; or run it on every node, with --no-ssh.

  --hostfile FILE         a line `HOST slots=GPUS` for each node. The first host is the default --master-addr
  --no-ssh                start only this node's ranks (DeepSpeed 0.14.5 or later)
  --node-rank N           with --no-ssh: this node's place in the hostfile, from 0
EOF
}

hostfile=
mode=ssh

own_option() {
    case $1 in
        --hostfile) hostfile=$2 ;;
        --no-ssh) mode=node ;;
        --node-rank) node_rank=$2 ;;
        *) return 1 ;;
    esac
}

read_hostfile() {
    [[ -n $hostfile ]] || die "--hostfile is required; see --help"
    # DeepSpeed would only warn, and train on this machine alone.
    [[ -f $hostfile ]] || die "--hostfile: there is no file '$hostfile'"
    local line host slots number=0
    world_size=0
    while IFS=$' \t\r' read -r line || [[ -n $line ]]; do
        number=$((number + 1))
        [[ $line != $'\xef\xbb\xbf'* ]] || die "$hostfile starts with a byte order mark, which DeepSpeed misreads"
        [[ -n $line && $line != \#* ]] || continue
        [[ $line =~ ^([^[:space:]]+)[[:space:]]+slots=([0-9]+)([[:space:]#]|$) ]] ||
            die "$hostfile:$number: expected 'HOST slots=GPUS', not '$line'"
        host=${BASH_REMATCH[1]} slots=${BASH_REMATCH[2]}
        require_host "$hostfile:$number" "$host"
        require_number "$hostfile:$number: slots" "$slots" 1
        [[ " ${hosts[*]} " != *" $host "* ]] || die "$hostfile:$number: $host is listed twice"
        hosts+=("$host")
        world_size=$((world_size + slots))
    done <"$hostfile"
    nodes=${#hosts[@]}
    ((nodes)) || die "$hostfile names no host"
}

prepare_ssh() {
    [[ -z $node_rank ]] || die "--node-rank goes with --no-ssh"
    $dry_run || command -v pdsh >/dev/null || die "pdsh is not installed: install it, or use --no-ssh on every node"
    # Without these, ssh asks for a password that nobody sees, or waits for hours on a dead link.
    PDSH_SSH_ARGS_APPEND="${PDSH_SSH_ARGS_APPEND:-} -o BatchMode=yes -o ConnectTimeout=$timeout"
    export PDSH_SSH_ARGS_APPEND+=" -o ServerAliveInterval=1 -o ServerAliveCountMax=$((heartbeat_timeout + 5))"
    local name
    for name in $(compgen -e); do # DeepSpeed forwards NCCL_* and PYTHON*, but not these
        [[ ! $name =~ ^(GLOO_|TORCH_NCCL_) ]] || forwarded_env+=("$name=${!name}")
    done
    # DeepSpeed pastes the working folder into a remote shell unquoted. So it is run from /, and the ranks come back.
    if [[ $(pwd -P) == *[^[:alnum:]_./+=,:@-]* ]]; then
        [[ $hostfile == /* ]] || hostfile=$PWD/$hostfile
        [[ ! -f .deepspeed_env ]] || export DS_ENV_FILE=${DS_ENV_FILE:-$PWD/.deepspeed_env}
        start_in=(env --chdir=/)
    fi
}

has_no_ssh() {
    local version
    version=$("$python" -c 'from importlib.metadata import version; print(version("deepspeed"))' 2>/dev/null) &&
        printf '%s\n' 0.14.5 "$version" | sort --version-sort --check=quiet
}

parse_options "$@"
read_hostfile
master_addr=${master_addr:-${hosts[0]#*@}}
start_in=()
if [[ $mode == ssh ]]; then
    prepare_ssh
    mode_args=(--force_multi --no_ssh_check)
else
    require_number --node-rank "$node_rank" 0 $((nodes - 1))
    $dry_run || has_no_ssh || die "--no-ssh needs DeepSpeed 0.14.5 or later in $python; launch_torchrun.sh does not"
    mode_args=(--no_ssh --node_rank "$node_rank")
fi
launcher=(
    "${start_in[@]}" "$python" -m deepspeed.launcher.runner "--hostfile=$hostfile" "${mode_args[@]}"
    --master_addr "$master_addr" --master_port "$master_port" "${launcher_args[@]}" --no_local_rank --module "$guard"
)
launch
