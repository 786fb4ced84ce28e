#!/usr/bin/env bash
# Sets everything up, then runs the default tests on the current stack and those marked `stacks` on each older one.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

# shellcheck disable=SC2329 # called through `once`
install_stack() {
    rm -rf ".stacks/$1"
    # An isolated build, because old DeepSpeed's setup imports itself if it finds torch, and fails on pydantic 2.
    pip install -q --use-pep517 --no-compile --no-deps --no-warn-conflicts --target ".stacks/$1" -r "tests/stacks/$1.txt"
}

older_stacks() {
    local pins stack status=0
    for pins in tests/stacks/ds*.txt; do
        stack=$(basename "$pins" .txt)
        once ".stacks/$stack/installed" tests/stacks/*.txt -- install_stack "$stack"
        echo "== $stack"
        PYTHONPATH=$PWD/.stacks/$stack pytest -q -p no:cacheprovider -m "stacks and not slow" || status=1
    done
    return "$status"
}

# Ranks wait for each other much of the time, so two runs at once finish sooner even on two cores.
log=$(mktemp)
trap 'rm -f "$log"' EXIT
older_stacks >"$log" 2>&1 &
older=$!
status=0
pytest -q || status=1
wait "$older" || status=1
cat "$log"
exit "$status"
