"""Where the config and TrainingArguments both have a say."""

from collections.abc import Iterator
from typing import Any

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import ACCUMULATION, BATCH, CLIPPING, MICRO_BATCH, Config
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.optimizer import LEARNING_RATE
from zero3_shim.validate.rules.scheduler import PEAK, TOTAL, WARMUP
from zero3_shim.validate.values import ABSENT, AUTO, is_number, quote

_MUST_MATCH = {
    MICRO_BATCH: "per_device_train_batch_size",
    ACCUMULATION: "gradient_accumulation_steps",
    CLIPPING: "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    LEARNING_RATE: "learning_rate",
    "optimizer.params.betas": "adam_beta1 and adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    PEAK: "learning_rate",
    WARMUP: "warmup_steps",
    TOTAL: "max_steps",
}
_SAME_SCHEDULE = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_ADAMW = {"optimizer.type": "AdamW", LEARNING_RATE: AUTO}


def _literals(config: Config) -> Iterator[tuple[str, Any, Any]]:
    """Each value that the Trainer will compare, and what with: None where the arguments do not say."""
    args = config.job.args
    for path, name in _MUST_MATCH.items():
        value, expected = config.get(path), args.get(name)
        if not isinstance(value, int | float | list) or (path == MICRO_BATCH and args.get("auto_find_batch_size")):
            continue
        if name in ("fp16", "bf16"):
            other = "bf16" if name == "fp16" else "fp16"
            expected = args.get(f"{name}_full_eval") or (False if expected is None and args.get(other) else expected)
        elif path.endswith("betas") and isinstance(value, list) and len(value) == 2 and all(map(is_number, value)):
            given = "adam_beta1" in args or "adam_beta2" in args
            expected = [args.get("adam_beta1", value[0]), args.get("adam_beta2", value[1])] if given else None
        elif path in (WARMUP, TOTAL) and expected is not None and expected < 1:
            expected = None  # worked out from the data set
        yield path, value, expected


@rule(
    ERROR,
    Example({**_ADAMW, LEARNING_RATE: 2e-5}, args={"learning_rate": 1e-4}),
    {LEARNING_RATE: AUTO},
    symptom="mismatch TrainingArguments",
    frontends=("trainer",),
)
def trainer_mismatch(config: Config) -> Iterator[Problem]:
    """A value in the config differs from the same setting in TrainingArguments.

    The Trainer compares the batch keys, clipping, precision, and the optimizer's and scheduler's settings, but only in
    `train()`, after the model has loaded. Arguments that `--arg` does not give count as unknown, not as their defaults.
    """
    for path, value, expected in _literals(config):
        if expected is not None and value != expected:
            yield Problem(
                path,
                f"{path} is {quote(value)} and TrainingArguments gives {quote(expected)} ({_MUST_MATCH[path]}), so the "
                "Trainer stops after the model has loaded",
                'Write "auto", or make the two agree.',
            )


@rule(NOTE, Example({CLIPPING: 0.3}), {CLIPPING: AUTO}, frontends=("trainer",))
def trainer_must_match(config: Config) -> Iterator[Problem]:
    """Values that the Trainer will compare with arguments that `--arg` did not give."""
    unchecked = [path for path, value, expected in _literals(config) if expected is None and value is not False]
    if unchecked:
        names = ", ".join(dict.fromkeys(_MUST_MATCH[path] for path in unchecked))
        yield Problem(
            unchecked[0],
            f"the Trainer stops after the model has loaded unless its arguments agree with this file on: {names}",
            'Write "auto", or pass --arg NAME=VALUE to check.',
        )


@rule(ERROR, Example({CLIPPING: ABSENT}, args={"max_grad_norm": 0.3}), {CLIPPING: AUTO}, frontends=("trainer",))
def max_grad_norm_ignored(config: Config) -> Iterator[Problem]:
    """Without `gradient_clipping` in the config, the Trainer's `max_grad_norm` is not applied.

    DeepSpeed's default is used: no clipping before 0.19.3, and 1.0 since. This is a warning unless
    `--arg max_grad_norm` shows that another limit was meant.
    """
    meant = config.job.args.get("max_grad_norm")
    if not config.has(CLIPPING) and meant != config.clipping:
        effect = "always clipped at 1.0" if config.clipping else "never clipped"
        yield Problem(
            CLIPPING,
            f"max_grad_norm{'' if meant is None else f'={meant:g}'} is ignored: "
            f"without {CLIPPING}, gradients are {effect}",
            f'Add "{CLIPPING}": "auto".',
            severity=WARNING if meant is None else None,
        )


@rule(
    ERROR,
    Example({ACCUMULATION: ABSENT, BATCH: AUTO}, args={"gradient_accumulation_steps": 2}),
    {ACCUMULATION: AUTO},
    symptom="Check batch related parameters",
    frontends=("trainer",),
)
def accumulation_missing(config: Config) -> Iterator[Problem]:
    """`"train_batch_size": "auto"` counts the Trainer's accumulation steps, but accelerate sets a missing key to 1."""
    steps = config.job.args.get("gradient_accumulation_steps", 1)
    if not config.has(ACCUMULATION) and config.get(BATCH) == AUTO and config.has(MICRO_BATCH) and steps > 1:
        yield Problem(
            ACCUMULATION,
            f"{BATCH} is filled for {steps} accumulation steps and DeepSpeed is told of 1, so it refuses the config",
            f'Add "{ACCUMULATION}": "auto".',
        )


@rule(WARNING, Example(_ADAMW, args={"optim": "adafactor"}), {"optimizer": ABSENT}, frontends=("trainer",))
def optim_ignored(config: Config) -> Iterator[Problem]:
    """An `optimizer` block wins over the Trainer's `optim`."""
    asked = config.script_optimizer.removesuffix("fused").removesuffix("torch").removesuffix("hf")
    written = "adamw" if config.optimizer == "adam" else config.optimizer
    if asked and written and asked != written:
        yield Problem(
            "optimizer",
            f"optim={config.job.args['optim']} is ignored: this block makes {quote(config.text('optimizer.type'))}",
            "Delete the optimizer block to use the Trainer's.",
        )


@rule(
    WARNING,
    Example({"scheduler.type": "WarmupLR", PEAK: AUTO, WARMUP: AUTO}),
    {"scheduler": ABSENT},
    frontends=("trainer",),
)
def lr_scheduler_type_ignored(config: Config) -> Iterator[Problem]:
    """A `scheduler` block wins over the Trainer's `lr_scheduler_type`.

    The usual one, WarmupLR, never decays, where the Trainer's default falls to 0.
    """
    name, asked = config.text("scheduler.type"), config.job.args.get("lr_scheduler_type")
    if name and asked != _SAME_SCHEDULE.get(name) and (asked or name == "WarmupLR"):
        effect = "the rate never decays" if name == "WarmupLR" else f"the schedule is {quote(name)}"
        yield Problem(
            "scheduler.type",
            f"lr_scheduler_type{f'={asked}' if asked else ''} is ignored, and {effect}",
            "Delete the scheduler block to use the Trainer's.",
        )
