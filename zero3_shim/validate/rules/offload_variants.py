"""Partial offload, SuperOffload, ZenFlow and Reflow: each needs a particular setting around it."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import OFFLOAD_OPTIMIZER, STAGE, ZERO, Config
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.nvme import ON_NVME
from zero3_shim.validate.rules.offload import ON_CPU
from zero3_shim.validate.values import ABSENT, AUTO

RATIO = f"{OFFLOAD_OPTIMIZER}.ratio"
SUPER_OFFLOAD = f"{OFFLOAD_OPTIMIZER}.super_offload"
_SUB_GROUP = f"{ZERO}.sub_group_size"
_ZENFLOW = f"{ZERO}.zenflow"
_REFLOW = f"{ZERO}.reflow"
HALF = {**ON_CPU, RATIO: 0.5, _SUB_GROUP: 1000}
_STEPWISE = {"select_strategy": "step", "select_interval": 2, "update_interval": 1}


@rule(ERROR, Example({STAGE: 2, **HALF}), {STAGE: 3}, symptom="Partial offloading only supported", since=(0, 12, 3))
def partial_offload_needs_stage_3(config: Config) -> Iterator[Problem]:
    """`ratio` below 1 is refused at any stage but 3."""
    if config.below_stage_3 and config.offload_ratio < 1:
        yield Problem(RATIO, f"DeepSpeed refuses a ratio at ZeRO stage {config.stage}", "Use stage 3, or delete ratio.")


@rule(
    ERROR,
    Example({**HALF, "optimizer.params.torch_adam": True}, "deepspeed"),
    {"optimizer.params.torch_adam": ABSENT},
    symptom="Hybrid Optimizer Only Supports DeepSpeedCPUAdam",
    since=(0, 12, 3),
)
def partial_offload_needs_cpu_adam(config: Config) -> Iterator[Problem]:
    """`ratio` below 1 works with DeepSpeedCPUAdam only, and from 0.20.2 only with bias correction."""
    if not config.offloads_partly:
        return
    if not config.may_use_cpu_adam:
        fix = 'Write "optimizer": {"type": "AdamW", ...} without torch_adam, or delete ratio.'
        yield Problem(RATIO, "DeepSpeed refuses a ratio with any optimizer but DeepSpeedCPUAdam", fix)
    elif config.get("optimizer.params.bias_correction") is False and config.job.deepspeed >= (0, 20, 2):
        yield Problem(RATIO, 'DeepSpeed refuses a ratio with "bias_correction": false', "Delete one of the two.")


@rule(ERROR, Example({**HALF, **ON_NVME}, "deepspeed", "0.12.6"), {RATIO: ABSENT}, since=(0, 12, 3))
def partial_offload_on_nvme(config: Config) -> Iterator[Problem]:
    """`ratio` below 1 is for CPU offload, not for NVMe.

    The share that should stay on the accelerator is swapped like the rest, and stepped on the CPU. Before 0.13.3 its
    optimizer runs only on CUDA, and crashes. Since then its moments stay in RAM, which is a warning.
    """
    if config.offloads_partly and config.offload(OFFLOAD_OPTIMIZER) == "nvme":
        crashes = config.job.deepspeed < (0, 13, 3)
        effect = "DeepSpeed crashes as it starts" if crashes else "that share's optimizer state fills RAM instead"
        yield Problem(
            RATIO,
            f"NVMe offload cannot keep a share of the optimizer on the accelerator: {effect}",
            'Write "device": "cpu", or delete ratio.',
            severity=None if crashes else WARNING,
        )


@rule(NOTE, Example({**ON_CPU, RATIO: 0.7}), {_SUB_GROUP: 1e8}, since=(0, 12, 3))
def partial_offload_rounds_down(config: Config) -> Iterator[Problem]:
    """`ratio` is counted in whole sub-groups.

    floor((1 - ratio) x sub-groups) of them stay on the accelerator. A rank has one for each `sub_group_size` elements
    of its shard, so at the default size that is often none.
    """
    size = config.number(_SUB_GROUP)
    size = 1e9 if size is None else size
    if config.offloads_partly and config.offload(OFFLOAD_OPTIMIZER) == "cpu" and size >= 1e9:
        yield Problem(
            RATIO,
            f"everything is offloaded unless each rank holds about {size / (1 - config.offload_ratio):,.0f} parameters",
            'Lower "sub_group_size", to 1e8 say.',
        )


@rule(
    ERROR,
    Example({**ON_CPU, SUPER_OFFLOAD: True, "optimizer.type": "Lion"}, "deepspeed"),
    {SUPER_OFFLOAD: ABSENT},
    since=(0, 18, 0),
)
def super_offload_unsupported(config: Config) -> Iterator[Problem]:
    """`super_offload` needs stage 3, optimizer offload and Adam, on NVIDIA GPUs.

    Below stage 3 it is ignored, which is a warning.
    """
    if not config.is_on(SUPER_OFFLOAD):
        return
    if config.below_stage_3 or not config.offload(OFFLOAD_OPTIMIZER):
        message = "super_offload does nothing without ZeRO stage 3 and optimizer offload"
        yield Problem(SUPER_OFFLOAD, message, 'Use stage 3 with "device": "cpu", or delete the key.', severity=WARNING)
    elif config.optimizer not in ("", "adam", "adamw"):
        yield Problem(SUPER_OFFLOAD, "super_offload works with Adam and AdamW only", "Use AdamW, or delete the key.")


@rule(
    ERROR,
    Example({_ZENFLOW: _STEPWISE}, "deepspeed"),
    ON_CPU,
    symptom="unexpected keyword argument 'step_id'",
    since=(0, 17, 5),
)
def zenflow_needs_offload(config: Config) -> Iterator[Problem]:
    """ZenFlow is a way of offloading the optimizer, and crashes without that offload.

    Stage 3 has it from 0.18.1.
    """
    if not config.has_block(_ZENFLOW):
        return
    if config.stage == 3 and config.job.deepspeed < (0, 18, 1):
        message = f"DeepSpeed {config.job.deepspeed} has no ZenFlow for ZeRO stage 3"
        yield Problem(_ZENFLOW, message, "Upgrade DeepSpeed to 0.18.1 or later, or use stage 2.", severity=WARNING)
    elif config.stage and not config.offload(OFFLOAD_OPTIMIZER):
        fix = 'Write "offload_optimizer": {"device": "cpu"}, or delete zenflow.'
        yield Problem(_ZENFLOW, "ZenFlow crashes by the first step without optimizer offload", fix)


@rule(
    ERROR,
    Example({**ON_CPU, _ZENFLOW: {**_STEPWISE, "select_strategy": AUTO}}, "deepspeed"),
    {_ZENFLOW: _STEPWISE},
    symptom="If use auto select strategy",
    since=(0, 17, 5),
)
def zenflow_settings_conflict(config: Config) -> Iterator[Problem]:
    """ZenFlow's strategy, intervals and `offload` must agree with each other."""
    if not config.has_block(_ZENFLOW):
        return
    strategy = config.text(f"{_ZENFLOW}.select_strategy") or AUTO
    select_path, update_path = f"{_ZENFLOW}.select_interval", f"{_ZENFLOW}.update_interval"
    select, update = config.number(select_path), config.number(update_path)
    for path in (select_path, update_path):
        if config.has(path) and config.get(path) != AUTO and not isinstance(config.get(path), int | float):
            yield Problem(path, 'DeepSpeed refuses an interval that is neither a number nor "auto"', "Write a number.")
    if strategy == AUTO and select is not None:
        message = 'DeepSpeed refuses a numeric select_interval while select_strategy is "auto", its default'
        yield Problem(select_path, message, 'Write "select_strategy": "step" or "epoch", or delete select_interval.')
    elif strategy != AUTO and config.get(select_path) in (ABSENT, AUTO):
        message = 'DeepSpeed refuses any select_strategy but "auto" without a numeric select_interval'
        yield Problem(select_path, message, 'Write a number for "select_interval".')
    elif strategy == "step" and select and update and select < update:
        yield Problem(
            select_path, "DeepSpeed refuses a select_interval below update_interval", f"Write {update} or more."
        )
    if update is not None and update < 1:
        yield Problem(update_path, "DeepSpeed refuses an update_interval below 1", "Write 1 or more.")
    overlap = f"{ZERO}.overlap_comm"
    at_stage_3 = config.stage == 3 and config.job.deepspeed >= (0, 18, 1)
    if at_stage_3 and config.is_on(f"{_ZENFLOW}.offload") and not config.is_on(overlap, default=True):
        yield Problem(overlap, "DeepSpeed refuses zenflow.offload without overlap_comm", 'Write "overlap_comm": true.')


@rule(
    ERROR,
    Example({_REFLOW: {}, "bf16.enabled": True}, "deepspeed"),
    ON_CPU,
    symptom="Reflow requires optimizer offload",
    since=(0, 20, 2),
)
def reflow_unsupported(config: Config) -> Iterator[Problem]:
    """Reflow needs stage 3, the whole optimizer offloaded, 16-bit weights and fp32 master weights.

    It excludes ZenFlow, `super_offload`, Muon, DeepCompile and `torch_autocast`.
    """
    if not config.has_block(_REFLOW):
        return
    low_masters = any(config.is_on(f"{name}.{name}_master_weights_and_grads") for name in ("fp16", "bf16"))
    obstacles = {
        f"at ZeRO stage {config.stage}": config.below_stage_3,
        "without optimizer offload": not config.offload(OFFLOAD_OPTIMIZER),
        "with a ratio below 1": config.offload_ratio < 1,
        "without fp16 or bf16": config.precision == "fp32",
        "with 16-bit master weights": low_masters,
        "with zenflow": config.has_block(_ZENFLOW),
        "with super_offload": config.is_on(SUPER_OFFLOAD),
        "with Muon": config.optimizer == "muon",
        "with DeepCompile": config.is_on("compile.deepcompile"),
        "with torch_autocast": config.is_on("torch_autocast.enabled"),
    }
    if found := [obstacle for obstacle, present in obstacles.items() if present]:
        yield Problem(_REFLOW, f"DeepSpeed refuses reflow {' and '.join(found)}", "Change that, or delete reflow.")
