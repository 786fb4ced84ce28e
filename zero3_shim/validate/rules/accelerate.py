"""The config that `accelerate launch --config_file` reads."""

import os
from collections.abc import Iterator
from typing import Any

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import ZERO
from zero3_shim.validate.job import CURRENT
from zero3_shim.validate.launch import BLOCK, FILE, INLINE, Launch
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO, as_number, closest, dotted, quote

TOP_LEVEL_KEYS = (
    *("compute_environment", "distributed_type", "mixed_precision", "use_cpu", "debug", "num_processes"),
    *("machine_rank", "num_machines", "gpu_ids", "main_process_ip", "main_process_port", "rdzv_backend"),
    *("same_network", "main_training_function", "enable_cpu_affinity", "fp8_config", BLOCK, "fsdp_config"),
    *("parallelism_config", "megatron_lm_config", "mpirun_config", "downcast_bf16", "tpu_name", "tpu_zone"),
    *("tpu_use_cluster", "tpu_use_sudo", "command_file", "commands", "tpu_vm", "tpu_env", "dynamo_config"),
)
BLOCK_KEYS = (
    *(*INLINE, FILE, "zero3_init_flag", "deepspeed_hostfile", "deepspeed_exclusion_filter"),
    *("deepspeed_inclusion_filter", "deepspeed_multinode_launcher", "deepspeed_moe_layer_cls_names"),
)
_OTHER_TYPES = ("NO", "FSDP", "XLA", "TPU", "MEGATRON_LM", "DATA_PARALLEL", "MODEL_PARALLEL")
_ENVIRONMENTS = ("LOCAL_MACHINE", "AMAZON_SAGEMAKER")
_OLD_TOP_LEVEL_KEYS = ("fp16", "dynamo_backend")  # accelerate still converts these
_OTHER_NAMES = {"stage": "zero_stage", "stage3_gather_16bit_weights_on_model_save": "zero3_save_16bit_model"}
_STAGE_3 = {f"{BLOCK}.zero_stage": 3, f"{BLOCK}.zero3_save_16bit_model": True}
_POINTING = {f"{BLOCK}.{FILE}": "ds.json"}


@rule(
    ERROR,
    Example({**_STAGE_3, "distributed_type": ABSENT}),
    {"distributed_type": "DEEPSPEED"},
    subject="launch",
    symptom="must be specified",
)
def launch_without_deepspeed(launch: Launch) -> Iterator[Problem]:
    """accelerate needs `distributed_type`, and reads `deepspeed_config` only when that is `DEEPSPEED`.

    With another type the block is ignored, which is a warning.
    """
    kind, fix = launch.values.get("distributed_type"), "Write distributed_type: DEEPSPEED."
    if "distributed_type" not in launch.values:
        if ZERO in launch.values:
            fix = "These are DeepSpeed's keys, which nothing reads from YAML. Save them as JSON."
        yield Problem("distributed_type", "there is no distributed_type, so accelerate refuses the file", fix)
    elif kind not in _OTHER_TYPES and not launch.uses_deepspeed and not str(kind).startswith("MULTI_"):
        yield Problem("distributed_type", f"accelerate knows no distributed_type {quote(kind)}", fix)
    elif not launch.uses_deepspeed and launch.block:
        message = f"{BLOCK} is ignored, because distributed_type is {quote(kind)}"
        yield Problem("distributed_type", message, fix, severity=WARNING)


@rule(
    ERROR, Example({**_STAGE_3, "zero_stage": 3}), {"zero_stage": ABSENT}, subject="launch", symptom="had unknown keys"
)
def launch_unknown_key(launch: Launch) -> Iterator[Problem]:
    """accelerate refuses an unknown key at the top level, and drops one in `deepspeed_config`.

    The second is a warning, but `stage: 3` there trains at stage 2.
    """
    if ZERO in launch.values or launch.values.get("compute_environment") == "AMAZON_SAGEMAKER":
        return
    newer = launch.job.accelerate > CURRENT["accelerate"]
    for name in launch.values:
        if name not in (*TOP_LEVEL_KEYS, *_OLD_TOP_LEVEL_KEYS):
            fix = f"Move it into {BLOCK}." if name in BLOCK_KEYS else _suggestion(name, TOP_LEVEL_KEYS)
            message = f"accelerate has no key {dotted((name,))}, so it refuses the file"
            yield Problem((name,), message, fix, severity=WARNING if newer else None)
    for name in launch.block if launch.uses_deepspeed else ():
        if name not in BLOCK_KEYS:
            fix = "Move it to the top level." if name in TOP_LEVEL_KEYS else _suggestion(name, BLOCK_KEYS)
            yield Problem((BLOCK, name), f"accelerate ignores {dotted((name,))} here", fix, severity=WARNING)


def _suggestion(name: str, known: tuple[str, ...]) -> str:
    guess = _OTHER_NAMES.get(name) or closest(name, known)
    return f"Did you mean {guess}?" if guess else f"Delete it. DeepSpeed's own keys go in the JSON that {FILE} names."


@rule(
    ERROR,
    Example({**_STAGE_3, "mixed_precision": False}),
    {"mixed_precision": "no"},
    subject="launch",
    symptom="has no attribute 'lower'",
)
def launch_invalid_value(launch: Launch) -> Iterator[Problem]:
    """accelerate cannot use this value.

    YAML reads a bare `no` as false, so `mixed_precision: 'no'` needs its quotes.
    """
    values, block = launch.values, launch.block

    def is_whole(value: Any) -> bool:
        return str(value).isdigit()

    precision = values.get("mixed_precision")
    checks = {
        ("mixed_precision",): (
            str(precision).lower() in ("no", "fp16", "bf16", "fp8"),
            "bf16, fp16, or 'no' in quotes",
        ),
        ("compute_environment",): (values.get("compute_environment") in _ENVIRONMENTS, "LOCAL_MACHINE"),
        ("num_processes",): (str(values.get("num_processes")).removeprefix("-").isdigit(), "the number of GPUs"),
        (BLOCK,): (isinstance(values.get(BLOCK), dict), "indented settings below it"),
        (BLOCK, FILE): (isinstance(block.get(FILE), str), "a path"),
        (BLOCK, "zero_stage"): (is_whole(block.get("zero_stage")), "0, 1, 2 or 3"),
        (BLOCK, "gradient_accumulation_steps"): (
            is_whole(steps := block.get("gradient_accumulation_steps")) or steps == AUTO,
            "a whole number, or auto",
        ),
        (BLOCK, "gradient_clipping"): (
            as_number(clipping := block.get("gradient_clipping")) is not None or str(clipping).lower() == AUTO,
            "a number, or auto",
        ),
    }
    for path, (valid, wanted) in checks.items():
        value = (block if len(path) > 1 else values).get(path[-1])
        if launch.uses_deepspeed and value is not None and not valid:
            yield Problem(path, f"{path[-1]} is read as {quote(value)}, which stops the launch", f"Write {wanted}.")


@rule(
    ERROR,
    Example({**_POINTING, "mixed_precision": "bf16"}, pointed_at={}),
    {"mixed_precision": ABSENT},
    subject="launch",
    symptom="the following accelerate config variables will be ignored",
)
def launch_file_and_inline(launch: Launch) -> Iterator[Problem]:
    """With `deepspeed_config_file`, accelerate refuses its own DeepSpeed settings, and `mixed_precision` too."""
    if not launch.uses_deepspeed or not launch.written_file:
        return
    paths = [(BLOCK, name) for name in launch.block if name in INLINE]
    for path in [*paths, *[("mixed_precision",)] * (launch.values.get("mixed_precision") is not None)]:
        there = INLINE[path[-1]][0] if path[-1] in INLINE else "bf16.enabled or fp16.enabled"
        message = f"accelerate refuses {path[-1]} together with {FILE}"
        yield Problem(path, message, f"Delete it here, and set {there} in the JSON.")


@rule(WARNING, Example(_POINTING), {}, passing_with={"pointed_at": {}}, subject="launch")
def launch_file_not_found(launch: Launch) -> Iterator[Problem]:
    """`deepspeed_config_file` is relative to the working directory, not to the YAML.

    accelerate tries to decode a path that does not exist as base64, with a puzzling error. This is a warning because
    the job may be launched from elsewhere. A file that is found beside the YAML is checked.
    """
    if launch.uses_deepspeed and launch.written_file and launch.config_file != launch.written_file:
        found = launch.config_file
        yield Problem(
            (BLOCK, FILE),
            f"{quote(launch.written_file)} does not exist from this directory, so a launch from here crashes"
            + ("" if found else "; the JSON was not checked"),
            f"Launch from {os.path.dirname(launch.file)}, or write {found}."
            if found
            else "Correct the path, or run from where the job starts.",
        )


@rule(WARNING, Example({f"{BLOCK}.zero3_save_16bit_model": True}), {f"{BLOCK}.zero_stage": 3}, subject="launch")
def launch_stage_unset(launch: Launch) -> Iterator[Problem]:
    """Without `zero_stage` or a config file, accelerate trains at stage 2."""
    if launch.has_inline_config and launch.block.get("zero_stage") is None:
        message = "no zero_stage is given: this trains at ZeRO stage 2"
        yield Problem((BLOCK, "zero_stage"), message, f"Write zero_stage: 3 in {BLOCK}, or the stage that you mean.")


@rule(
    WARNING,
    Example({**_STAGE_3, f"{BLOCK}.offload_optimizer_device": "nvme", f"{BLOCK}.offload_optimizer_nvme_path": "swap"}),
    {f"{BLOCK}.offload_optimizer_device": "cpu", f"{BLOCK}.offload_optimizer_nvme_path": ABSENT},
    subject="launch",
)
def launch_nvme_path_lost(launch: Launch) -> Iterator[Problem]:
    """`accelerate launch` never passes the NVMe paths on to the workers.

    They swap to a folder called `none` in the working directory, whether or not the YAML gives a path.
    """
    for name in ("offload_optimizer", "offload_param"):
        if launch.has_inline_config and str(launch.block.get(f"{name}_device")).lower() == "nvme":
            yield Problem(
                (BLOCK, f"{name}_nvme_path"),
                "accelerate passes no NVMe path to the workers, so they swap to ./none, on whichever disk that is",
                f"Put the settings in a JSON (`zero3-shim config zero3_nvme`), and name it with {FILE}.",
            )


@rule(
    ERROR,
    Example({**_STAGE_3, "mixed_precision": "bf16"}, args={"bf16": False}),
    {},
    passing_with={"args": {"bf16": True}},
    subject="launch",
    symptom="mismatch TrainingArguments",
    frontends=("trainer",),
)
def launch_precision_mismatch(launch: Launch) -> Iterator[Problem]:
    """The YAML's `mixed_precision` does not set the Trainer's `bf16` or `fp16`, and the Trainer compares the two.

    This is a note until `--arg` gives the argument.
    """
    args, name = launch.job.args, launch.job.mixed_precision
    chosen = any(args.get(kind) for kind in ("fp16", "bf16", f"{name}_full_eval"))
    if launch.has_inline_config and name in ("fp16", "bf16") and not chosen:
        yield Problem(
            "mixed_precision",
            f"the Trainer stops after the model has loaded unless TrainingArguments has {name}=True as well",
            f"Set {name}=True there" + ("." if name in args else f", and pass --arg {name}=true here."),
            severity=None if name in args else NOTE,
        )
