#!/usr/bin/env bash
# Sets everything up, validates a config, and fine-tunes a small model under ZeRO-3 with offload into ./output,
# or $OUTPUT.
set -euo pipefail
# shellcheck source=scripts/setup.sh
source "$(dirname "$0")/setup.sh"

export OUTPUT=${OUTPUT:-output}
ranks=()
if ! python -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    ranks=(--num_gpus 2) # CPU ranks
    export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((($(getconf _NPROCESSORS_ONLN) + 1) / 2))}
fi
deepspeed "${ranks[@]}" --module zero3_shim.validate configs/zero3_offload.json
deepspeed "${ranks[@]}" scripts/finetune.py --deepspeed configs/zero3_offload.json --output "$OUTPUT" "$@"
python - <<'PYTHON'
import os

from transformers import pipeline

print(pipeline("text-generation", os.environ["OUTPUT"])("The assert statement", max_new_tokens=20)[0]["generated_text"])
PYTHON
