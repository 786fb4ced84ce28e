"""Offload settings that switch nothing on, and optimizers that cannot work on what is offloaded."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import FORCE_CPU_OPTIMIZER, OFFLOAD_OPTIMIZER, OFFLOAD_PARAM, STAGE, ZERO, Config
from zero3_shim.validate.edits import Delete
from zero3_shim.validate.job import HUGGING_FACE
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO

ON_CPU = {f"{OFFLOAD_OPTIMIZER}.device": "cpu"}
_DEVICE = f"{OFFLOAD_OPTIMIZER}.device"
_CUDA_KERNELS = ("fusedadam", "fusedlamb", "fusedlion", "apex", "bnb", "paged", "lion8bit", "lion32bit", "adamw8bit")
_KEPT_AS_ADAM = ("adam", "adamw", "adamwhf", "adamwtorch", "adamwtorchfused", "pagedadamw32bit", "deepspeedcpuadam")


@rule(WARNING, Example({_DEVICE: AUTO}), ON_CPU)
def offload_device_unset(config: Config) -> Iterator[Problem]:
    """An offload block without a device offloads nothing.

    `"auto"` does not choose a device: it means "none", unless `accelerate launch` is given an `--offload_..._device`
    flag. The run keeps everything on the accelerator, and says nothing.
    """
    for block in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM):
        device = config.get(f"{block}.device")
        if config.has_block(block) and (device is ABSENT or device == AUTO):
            cause = '"device": "auto" means "none"' if device == AUTO else "it names no device"
            yield Problem(
                f"{block}.device",
                f"{block.removeprefix(f'{ZERO}.')} offloads nothing: {cause}",
                'Write "device": "cpu" to offload, or "none" if you do not mean to.',
            )


@rule(ERROR, Example({OFFLOAD_OPTIMIZER: AUTO}), {OFFLOAD_OPTIMIZER: {"device": "cpu"}}, symptom="has no attribute")
def offload_not_a_block(config: Config) -> Iterator[Problem]:
    """`"auto"` or `null` stands in place of an offload block.

    The Trainer and accelerate look inside it and crash. DeepSpeed by itself takes `"auto"` for no offload, which is a
    warning.
    """
    fix = 'Write {"device": "cpu"} to offload, or delete the key.'
    plain = config.job.frontend == "deepspeed"
    for block in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM):
        if config.get(block) == AUTO and plain:
            yield Problem(block, '"auto" here means no offload', fix, severity=WARNING)
        elif config.get(block) == AUTO:
            yield Problem(block, 'accelerate stops with AttributeError: it expects a block here, not "auto"', fix)
    if config.get(OFFLOAD_OPTIMIZER) is None and not plain and not config.has("optimizer"):
        message = "accelerate stops with AttributeError after the model has loaded: it expects a block here, not null"
        yield Problem(OFFLOAD_OPTIMIZER, message, fix, Delete())


@rule(ERROR, Example({STAGE: 0, **ON_CPU}, "deepspeed"), {STAGE: 3}, symptom="CPUAdam param is on")
def offload_without_zero(config: Config) -> Iterator[Problem]:
    """Optimizer offload needs ZeRO.

    At stage 0 nothing moves to the CPU, but the CPU optimizer is chosen all the same, and is handed weights that are
    on the accelerator. With an optimizer that is not swapped, the setting is only ignored, which is a warning.
    """
    if config.stage == 0 and config.offload(OFFLOAD_OPTIMIZER):
        crashes = config.steps_with_cpu_kernel
        effect = "the CPU optimizer gets weights that are on the accelerator, and the first step crashes"
        yield Problem(
            _DEVICE,
            f"at ZeRO stage 0, {effect if crashes else 'nothing is offloaded'}",
            'Write "stage": 3 (or 1 or 2), or delete offload_optimizer.',
            severity=None if crashes else WARNING,
        )


@rule(WARNING, Example({STAGE: 2, f"{OFFLOAD_PARAM}.device": "cpu"}), {STAGE: 3})
def param_offload_needs_stage_3(config: Config) -> Iterator[Problem]:
    """`offload_param` is ignored below stage 3."""
    if config.below_stage_3 and config.offload(OFFLOAD_PARAM):
        yield Problem(
            f"{OFFLOAD_PARAM}.device",
            f"parameters are not offloaded at ZeRO stage {config.stage}",
            "Use stage 3, or delete the parameter offload.",
        )


@rule(
    ERROR,
    Example({**ON_CPU, "optimizer": ABSENT}, "deepspeed", args={"optim": "AdamW"}),
    {FORCE_CPU_OPTIMIZER: False},
    symptom="ZeRO-Offload with a client provided optimizer",
)
def offload_refuses_optimizer(config: Config) -> Iterator[Problem]:
    """With optimizer offload, DeepSpeed refuses any optimizer from the script but its own CPU ones.

    The Trainer and accelerate swap in DeepSpeedCPUAdam, unless offload is asked for with the deprecated `cpu_offload`,
    which they do not see. Under plain DeepSpeed this is a warning until `--arg optim=CLASS` names the optimizer.
    """
    if not config.offload(OFFLOAD_OPTIMIZER) or config.has("optimizer") or config.swaps_optimizer:
        return
    accepted = ["deepspeedcpuadam"] + ["deepspeedcpulion"] * (config.job.deepspeed >= (0, 17, 6))
    if not config.is_on(FORCE_CPU_OPTIMIZER, default=True) or config.script_optimizer in accepted:
        return
    if config.job.frontend != "deepspeed":
        yield Problem(
            f"{ZERO}.cpu_offload",
            "accelerate does not see this deprecated key, so it keeps the script's optimizer, which DeepSpeed refuses",
            'Write "offload_optimizer": {"device": "cpu"} instead.',
        )
        return
    known = bool(config.script_optimizer)
    yield Problem(
        FORCE_CPU_OPTIMIZER,
        "with optimizer offload, deepspeed.initialize refuses the script's optimizer "
        + ("because it is not" if known else "unless it is")
        + " DeepSpeedCPUAdam",
        f'Add an "optimizer" block, pass DeepSpeedCPUAdam, or write "{FORCE_CPU_OPTIMIZER}": false.',
        severity=None if known else WARNING,
    )


@rule(ERROR, Example(ON_CPU, args={"optim": "sgd"}), {FORCE_CPU_OPTIMIZER: False}, frontends=HUGGING_FACE)
def offload_replaces_optimizer(config: Config) -> Iterator[Problem]:
    """With optimizer offload, accelerate silently replaces the script's optimizer with DeepSpeedCPUAdam.

    AdamW survives that. SGD trains as Adam, and Adafactor and Adagrad crash. Another kind of Adam becomes the plain
    one, which is a warning. Under accelerate alone this is a note until `--arg optim=CLASS` names the optimizer.
    """
    name = config.script_optimizer
    if not config.swaps_optimizer or name in _KEPT_AS_ADAM or (not name and config.job.frontend == "trainer"):
        return
    if name in ("lion32bit", "pagedlion32bit", "deepspeedcpulion") and config.job.deepspeed >= (0, 17, 6):
        return
    which = f"the {config.job.args['optim']} optimizer" if name else "the script's optimizer, whatever it is,"
    yield Problem(
        _DEVICE,
        f"accelerate replaces {which} with DeepSpeed's CPU optimizer, and says nothing",
        f'To keep an optimizer other than AdamW, write "{FORCE_CPU_OPTIMIZER}": false. It must run on the CPU.',
        severity=NOTE if not name else WARNING if name.startswith(("adamw", "pagedadamw", "fusedadam")) else None,
    )


@rule(
    ERROR,
    Example({**ON_CPU, "optimizer.type": "Lamb", "zero_allow_untested_optimizer": True}, "deepspeed"),
    {"optimizer.type": "AdamW"},
)
def offload_gpu_only_optimizer(config: Config) -> Iterator[Problem]:
    """An optimizer that has only a CUDA kernel is given gradients that are on the CPU.

    That is Lamb in the config, or FusedAdam, Apex or bitsandbytes from the script once `zero_force_ds_cpu_optimizer`
    is false. Outside the Trainer this is a note until `--arg optim=CLASS` names the optimizer.
    """
    if not config.offload(OFFLOAD_OPTIMIZER) or config.stage == 0:
        return
    effect = "runs only on the GPU, and offload keeps its gradients on the CPU, so the first step crashes"
    fix = 'Write "optimizer": {"type": "AdamW", ...}, for which DeepSpeed picks its CPU kernel.'
    if config.optimizer == "lamb":
        yield Problem("optimizer.type", f"Lamb {effect}", fix)
    elif not config.has("optimizer") and not config.is_on(FORCE_CPU_OPTIMIZER, default=True):
        if any(kernel in config.script_optimizer for kernel in _CUDA_KERNELS):
            yield Problem(FORCE_CPU_OPTIMIZER, f"{config.job.args['optim']} {effect}", fix)
        elif not config.script_optimizer and config.job.frontend != "trainer":
            message = "the script's optimizer must run on the CPU: torch's do, and FusedAdam and bitsandbytes' crash"
            yield Problem(FORCE_CPU_OPTIMIZER, message, "Name it with --arg optim=CLASS to check.", severity=NOTE)


@rule(
    ERROR,
    Example({"optimizer": ABSENT}, "deepspeed", args={"optim": "DeepSpeedCPUAdam"}),
    ON_CPU,
    symptom="CPUAdam param is on",
)
def cpu_optimizer_without_offload(config: Config) -> Iterator[Problem]:
    """DeepSpeedCPUAdam from the script needs optimizer offload.

    Without it the weights stay on the accelerator. The file cannot show this: pass `--arg optim=DeepSpeedCPUAdam`.
    """
    from_script = not config.has("optimizer") and config.script_optimizer.startswith("deepspeedcpu")
    if from_script and not config.offload(OFFLOAD_OPTIMIZER):
        yield Problem(
            OFFLOAD_OPTIMIZER,
            f"{config.job.args['optim']} gets weights that are on the accelerator, so the first step crashes",
            'Write "offload_optimizer": {"device": "cpu"}, or use torch.optim.AdamW.',
        )


@rule(
    ERROR,
    Example({"bf16.enabled": True, "bf16.bf16_master_weights_and_grads": True}, "deepspeed"),
    ON_CPU,
    symptom="Master weights feature requires",
)
def master_weights_need_offload(config: Config) -> Iterator[Problem]:
    """16-bit master weights need ZeRO with optimizer offload and DeepSpeedCPUAdam.

    bf16 ones can do without offload when `bf16_optimizer_states` is on as well. Before 0.18.3 they need stage 2.
    """
    states = config.is_on("bf16.bf16_optimizer_states")
    if states and not config.is_on("bf16.bf16_master_weights_and_grads"):
        message = "DeepSpeed refuses bf16_optimizer_states without bf16_master_weights_and_grads"
        yield Problem("bf16.bf16_optimizer_states", message, "Switch both on, or neither.")
    modern = config.job.deepspeed >= (0, 18, 3)
    for name in ("fp16", "bf16"):
        path = f"{name}.{name}_master_weights_and_grads"
        read = config.precision_on(name) or config.job.deepspeed >= (0, 17, 1)
        if not (read and config.is_on(path) and config.knows(path)) or config.stage is None:
            continue
        if config.stage not in ((1, 2, 3) if modern else (2,)):
            message = f"DeepSpeed {config.job.deepspeed} refuses 16-bit master weights at ZeRO stage {config.stage}"
            yield Problem(path, message, f"Use stage {'1, 2 or 3' if modern else 2}, or delete the key.")
            continue
        stays_on_accelerator = name == "bf16" and states and not config.offload(OFFLOAD_OPTIMIZER)
        if config.precision_on(name) and not (config.may_use_cpu_adam or stays_on_accelerator):
            message = "DeepSpeed refuses 16-bit master weights without optimizer offload and DeepSpeedCPUAdam"
            yield Problem(path, message, "Offload the optimizer and use AdamW, or delete the key.")
