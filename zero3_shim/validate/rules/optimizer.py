"""The `optimizer` block."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import CLIPPING, OFFLOAD_OPTIMIZER, ZERO, Config
from zero3_shim.validate.edits import Write
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO, closest, dotted, quote

TYPE = "optimizer.type"
LEARNING_RATE = "optimizer.params.lr"
_UNTESTED = "zero_allow_untested_optimizer"
# DeepSpeed looks any name that is not its own up in torch.optim, where case matters.
_TORCH = (
    *("ASGD", "Adadelta", "Adafactor", "Adamax", "LBFGS", "Muon"),
    *("NAdam", "RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)
_TESTED = ("adam", "adamw", "adagrad", "lion", "muon", "muadam", "muadamw")
_PARAMETER_NAMES = {
    "learning_rate": "lr",
    "epsilon": "eps",
    "adamw_mode": "adam_w_mode",
    "beta1": "betas",
    "beta2": "betas",
}


def _exists(config: Config) -> bool:
    return config.optimizer in config.schema.optimizers or config.text(TYPE) in _TORCH


@rule(
    ERROR,
    Example({TYPE: "DeepSpeedCPUAdam"}, "deepspeed"),
    {TYPE: "AdamW"},
    symptom="is not a supported DeepSpeed Optimizer",
)
def unknown_optimizer(config: Config) -> Iterator[Problem]:
    """The optimizer's type is neither one of this DeepSpeed's nor a class in `torch.optim`."""
    name, schema = config.text(TYPE), config.schema
    if not isinstance(config.get(TYPE), str) or name == AUTO or _exists(config):
        return
    guess = closest(name, [*_TORCH, *schema.optimizers], 0.8)
    if added := schema.added("optimizers", config.optimizer):
        fix = f"Upgrade DeepSpeed to {added} or later."
    elif removed := schema.removed("optimizers", config.optimizer):
        fix = f'It was removed in {removed}. Write "AdamW".'
    elif guess:
        fix = f'Did you mean "{guess}"?'
    else:
        fix = 'Write "AdamW": DeepSpeed picks its fused or CPU kernel by itself. Any other comes from the script.'
    yield Problem(
        TYPE,
        f"DeepSpeed {config.job.deepspeed} has no optimizer called {quote(name)}, and crashes as it starts",
        fix,
        Write(guess) if guess and guess.lower() == name.lower() else None,
        severity=None if schema.exact else WARNING,
    )


@rule(ERROR, Example({TYPE: "SGD"}, "deepspeed"), {_UNTESTED: True}, symptom="untested ZeRO Optimizer")
def untested_optimizer(config: Config) -> Iterator[Problem]:
    """ZeRO refuses optimizers other than Adam, Adagrad, Lion and Muon until it is told to allow them."""
    if config.stage and _exists(config) and config.optimizer not in _TESTED and not config.values.get(_UNTESTED):
        message = f"ZeRO refuses the {config.text(TYPE)} optimizer as untested"
        yield Problem(TYPE, message, f'Add "{_UNTESTED}": true, or use AdamW.')


@rule(
    ERROR,
    Example({"optimizer.params.momentum": 0.9}, "deepspeed"),
    {"optimizer.params.momentum": ABSENT},
    symptom="unexpected keyword argument",
)
def unknown_optimizer_parameter(config: Config) -> Iterator[Problem]:
    """The optimizer's constructor does not take this parameter.

    Which constructor that is depends on offload. `max_grad_norm` is refused for all of them.
    """
    kind = config.optimizer_class
    signature = config.schema.signatures.get(kind or "")
    accepted = list(signature.accepted) if signature else []
    if kind in ("FusedAdam", "DeepSpeedCPUAdam"):
        accepted = [name for name in accepted if name != "adamw_mode"] + ["adam_w_mode", "torch_adam"]
        accepted += ["fp32_optimizer_states"] * (config.job.deepspeed >= (0, 19, 1))
    for name, value in config.block("optimizer.params").items() if config.optimizer else ():
        path = ("optimizer", "params", name)
        if name == "max_grad_norm":
            yield Problem(path, "DeepSpeed refuses max_grad_norm here", f'Write "{CLIPPING}" at the top level instead.')
        elif name == "amsgrad" and value is True and kind in ("FusedAdam", "FusedLamb"):
            yield Problem(path, f"{kind} refuses amsgrad", 'Delete it, or with Adam add "torch_adam": true.')
        elif signature and name not in accepted:
            guess = _PARAMETER_NAMES.get(name) or closest(name, accepted)
            yield Problem(
                path,
                f"{kind} takes no {dotted((name,))} from the config, so DeepSpeed crashes as it starts",
                f'Did you mean "{guess}"?' if guess in accepted else f"It takes {', '.join(dict.fromkeys(accepted))}.",
                severity=None if config.schema.exact else WARNING,
            )


@rule(ERROR, Example({LEARNING_RATE: AUTO}), {TYPE: "AdamW"}, symptom="DeepSpeedZeRoOffload")
def optimizer_missing(config: Config) -> Iterator[Problem]:
    """An `optimizer` block has no `type`, so it makes no optimizer.

    The Trainer and accelerate then make none either. Under plain DeepSpeed the script may bring one: there a block
    without a type is a warning, and no block at all is a note.
    """
    plain = config.job.frontend == "deepspeed"
    if config.has_block("optimizer") and config.get(TYPE) in (ABSENT, None):
        effect = "it is ignored" if plain else "there is no optimizer, and training crashes"
        fix = 'Add "type": "AdamW", or delete the block.'
        yield Problem(TYPE, f"the optimizer block has no type, so {effect}", fix, severity=WARNING if plain else None)
    elif plain and not (config.has("optimizer") or config.script_optimizer or config.offload(OFFLOAD_OPTIMIZER)):
        yield Problem(
            OFFLOAD_OPTIMIZER,
            "to train, the script must pass an optimizer; DeepSpeedCPUAdam would crash, as nothing offloads it",
            'For inference this is right. To train, add an "optimizer" block, or check yours with --arg optim=CLASS.',
            severity=NOTE,
        )


@rule(ERROR, Example({TYPE: "AdamW"}, args={"learning_rate": 2e-5}), {LEARNING_RATE: AUTO})
def learning_rate_missing(config: Config) -> Iterator[Problem]:
    """An `optimizer` block without `params.lr` trains at the optimizer's own default, which for Adam is 1e-3.

    The Trainer's `learning_rate` is not used. This is a warning unless `--arg learning_rate` shows that another rate
    was meant.
    """
    scheduler = config.block("scheduler.params")
    set_by_scheduler = any(name in scheduler for name in ("warmup_max_lr", "cycle_max_lr", "lr_range_test_min_lr"))
    if not _exists(config) or config.optimizer == "muon" or config.has(LEARNING_RATE) or set_by_scheduler:
        return
    plain, meant = config.job.frontend == "deepspeed", config.job.args.get("learning_rate")
    if meant != 1e-3:
        yield Problem(
            LEARNING_RATE,
            "the optimizer block has no params.lr, so it trains at the optimizer's default (1e-3 for Adam)"
            + (f", not at {meant:g}" if meant is not None else ""),
            f"""Write "params": {{"lr": {"2e-5}, or the rate that you mean" if plain else '"auto"}'}.""",
            severity=WARNING if meant is None else None,
        )


@rule(
    ERROR,
    Example({TYPE: "Muon"}, "deepspeed"),
    {f"{ZERO}.reduce_scatter": False},
    symptom="Muon and reduce scatter cannot be used together",
    since=(0, 17, 6),
)
def muon_at_stage_3(config: Config) -> Iterator[Problem]:
    """Muon needs whole gradients, so at stage 3 it needs `reduce_scatter` off.

    Stage 3 has no code for Muon before 0.18.9, which is a warning.
    """
    if config.stage != 3 or config.optimizer != "muon":
        return
    path = f"{ZERO}.reduce_scatter"
    if config.job.deepspeed < (0, 18, 9):
        message = f"ZeRO stage 3 in DeepSpeed {config.job.deepspeed} has no code for Muon's update"
        yield Problem(TYPE, message, "Upgrade DeepSpeed to 0.19.8 or later, or use stage 2.", severity=WARNING)
    elif config.is_on(path, default=True):
        yield Problem(
            path,
            "DeepSpeed refuses Muon with reduce_scatter, which is on by default",
            'Write "reduce_scatter": false.',
            Write(False),
        )
