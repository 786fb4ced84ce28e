"""Times `zero3_shim.from_pretrained` against the stock load under ZeRO-3, on simulated ranks, in turns.

python scripts/dev/benchmark_loading.py HuggingFaceTB/SmolLM2-135M-Instruct openai-community/gpt2
"""

import argparse
import functools
import resource
import statistics
import time
from pathlib import Path

from zero3_shim.rehearse import process


def load(name: str, patched: bool, precision: str) -> tuple[float, float]:
    """Seconds, and megabytes by which the resident memory grew at its peak."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.integrations import HfDeepSpeedConfig

    import zero3_shim

    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 3}}
    _announced = HfDeepSpeedConfig(config | {"bf16": {"enabled": precision == "bf16"}})
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    torch.distributed.barrier()
    started = time.perf_counter()
    zero3_shim.from_pretrained(AutoModelForCausalLM, name) if patched else AutoModelForCausalLM.from_pretrained(name)
    torch.distributed.barrier()
    return time.perf_counter() - started, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="hub names or folders of causal language models")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="bf16")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    process.preload()
    from huggingface_hub import snapshot_download

    from zero3_shim.rehearse.ranks import run_ranks

    print("| Model | Stock (s) | from_pretrained (s) | Stock (MB) | from_pretrained (MB) |\n|---|---|---|---|---|")
    for name in options.models:
        wanted = ["config.json", "model*.safetensors*"]
        folder = name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted)
        samples: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        for patched in (False, True) * options.repeats:
            by_rank = run_ranks(functools.partial(load, folder, patched, options.precision), options.ranks, 600)
            samples[patched].append((by_rank[0][0], max(memory for _, memory in by_rank)))
        seconds = [f"{statistics.median(each[0] for each in runs):.2f}" for runs in samples.values()]
        memory = [f"{statistics.median(each[1] for each in runs):.0f}" for runs in samples.values()]
        print("| " + " | ".join([name, *seconds, *memory]) + " |")


if __name__ == "__main__":
    main()
