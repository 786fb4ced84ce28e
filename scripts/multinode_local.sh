#!/usr/bin/env bash
# Makes two hosts on this machine, trains across them with each launch script, and compares the weights with a
# single-process run. See --help and docs/multi-node.md.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
python=$here/../.venv/bin/python
[[ -x $python ]] || python=python3
PYTHONPATH=$here${PYTHONPATH:+:$PYTHONPATH} exec "${PYTHON:-$python}" -m local_cluster "$@"
