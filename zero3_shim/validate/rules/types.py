"""Values of the wrong type, or out of range."""

import math
import operator
import re
from collections.abc import Iterator, Mapping
from typing import Any

from zero3_shim.findings import ERROR, NOTE, WARNING, Severity
from zero3_shim.validate.config import (
    ACCUMULATION,
    BATCH,
    CLIPPING,
    MICRO_BATCH,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGE,
    ZERO,
    Config,
)
from zero3_shim.validate.edits import Write
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.keys import known_keys
from zero3_shim.validate.schema import Key
from zero3_shim.validate.values import AUTO, KeyPath, as_boolean, as_number, closest, dotted, is_number, quote

_DTYPES = ["fp32", "bf16", "fp16", "float32", "bfloat16", "float16", "float", "half"]
_DTYPES += ["torch.float32", "torch.bfloat16", "torch.float16"]
_COUNT = Key("int", gt=0, nullable=True)
# What DeepSpeed demands of keys that it takes as written and uses in every run. Their source has no types to read.
ALWAYS_USED = {
    BATCH: _COUNT,
    MICRO_BATCH: _COUNT,
    ACCUMULATION: _COUNT,
    CLIPPING: Key("float"),
    "steps_per_print": Key("float", gt=0, nullable=True),
    "gradient_predivide_factor": Key("float", gt=0),
    "prescale_gradients": Key("bool", nullable=True),
    "wall_clock_breakdown": Key("bool"),
    "flops_profiler.enabled": Key("bool"),
    "fp16.enabled": Key("bool", nullable=True),
    "bf16.enabled": Key("bool", nullable=True),
    "optimizer.type": Key("str", nullable=True),
    "scheduler.type": Key("str", nullable=True),
    "optimizer.params": Key("object", nullable=True),
    "scheduler.params": Key("object", nullable=True),
    "data_types.grad_accum_dtype": Key(choices=_DTYPES, nullable=True),
    "data_types.param_dtype": Key(choices=_DTYPES, nullable=True),
    "torch_autocast.dtype": Key(choices=_DTYPES),
    "checkpoint.tag_validation": Key(choices=["warn", "ignore", "fail"]),
    "gradient_allreduce_op": Key(choices=["mean", "sum"]),
    "communication_data_type": Key(choices=["fp32", "bf16", "fp16"], nullable=True),
}
_ALWAYS_OPENED = (
    *("optimizer", "scheduler", "fp16", "bf16", "aio", "activation_checkpointing", "checkpoint", "data_types"),
    *("flops_profiler", "autotuning", "data_efficiency", "pipeline"),
)
_NO_BOOLEAN = ("fp16.loss_scale", "fp16.loss_scale_window", "fp16.min_loss_scale")
_MAY_BE_NULL = ("bf16", "bfloat16", "aio")
_ANY_CASE = ("checkpoint.tag_validation", "gradient_allreduce_op", "communication_data_type")
_PARAMETERS = {
    "optimizer": dict.fromkeys(("lr", "eps", "weight_decay", "momentum"), Key("float", ge=0)),
    "scheduler": dict.fromkeys(("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"), Key("float")),
}
_NOUNS = {
    "object": "a block, { ... }",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "str": "text",
    "list": "a list",
}
_BOUNDS = {
    "ge": (operator.ge, "at least"),
    "gt": (operator.gt, "above"),
    "le": (operator.le, "at most"),
    "lt": (operator.lt, "below"),
}
_PYDANTIC_2 = (0, 15, 0)


def _demand(config: Config, name: str, key: Key) -> Key | None:
    """What is asked of a value, where DeepSpeed's code asks something other than its declared type."""
    if name == "communication_data_type" and config.job.deepspeed < (0, 14, 1):
        return Key(choices=["fp32", "bfp16", "fp16"], nullable=True)
    if name == f"{ZERO}.zenflow.select_strategy":
        return Key(choices=["auto", "step", "epoch"])
    if name.startswith(f"{ZERO}.leaf_module"):  # takes null, and one name in place of a list
        return key._replace(nullable=True, type=key.type if key.type == "object" else None)
    return None if key.checked else ALWAYS_USED.get(name)


def _typed(config: Config) -> Iterator[tuple[KeyPath, Any, Key, bool]]:
    """Each value with what is asked of it, and whether a wrong one is sure to break the run."""
    hugging_face = config.job.frontend != "deepspeed"
    for path, value, key in known_keys(config):
        name = ".".join(path)
        if (value == AUTO and (key.checked or key.type != "object")) or (name == ZERO and isinstance(value, bool)):
            continue  # these have rules of their own
        if name == "steps_per_print" and (hugging_face or (is_number(value) and value < 0)):
            continue  # accelerate overwrites it
        if demand := _demand(config, name, key):
            yield path, value, demand, True
        elif key.type == "object" and not key.checked:
            if value is not None or name not in _MAY_BE_NULL:
                yield path, value, key, key.strict or name in _ALWAYS_OPENED
        elif value is not None or key.checked:
            yield path, value, key, key.checked
    for block, keys in _PARAMETERS.items():
        for name, value in config.block(f"{block}.params").items():
            per_group = block == "scheduler" and isinstance(value, list | None)
            if name in keys and value != AUTO and not per_group and config.has(f"{block}.type"):
                yield (block, "params", name), value, keys[name], True


def _unquoted(value: Any, key: Key) -> Any:
    """What a quoted number or boolean stands for; None for any other value."""
    if not isinstance(value, str):
        return None
    if key.type == "bool":
        return as_boolean(value)
    numeric = key.type in ("int", "float") or (key.choices and is_number(key.choices[0]))
    return as_number(value) if numeric else None


def _wanted(key: Key) -> str:
    return f"one of {', '.join(map(quote, key.choices[:4]))}" if key.choices else _NOUNS.get(key.type or "", "a value")


def _fits(value: Any, key: Key, lenient: bool) -> bool:
    if value is None:
        return key.nullable
    match key.type:
        case "object":
            return isinstance(value, Mapping) or (lenient and key.checked and value == [])
        case "bool":
            return value in (0, 1)
        case "int" | "float":
            return isinstance(value, int | float)
        case "str":
            return isinstance(value, str) or (lenient and key.checked and isinstance(value, int | float))
        case "list":
            return isinstance(value, list)
    return True


@rule(
    ERROR,
    Example({OFFLOAD_OPTIMIZER: "cpu"}, "deepspeed"),
    {OFFLOAD_OPTIMIZER: {"device": "cpu"}},
    symptom="valid dict",
)
def wrong_type(config: Config) -> Iterator[Problem]:
    """A value is of a type that its key cannot take.

    For a key that DeepSpeed neither checks nor always uses, this is a warning.
    """
    lenient = config.job.deepspeed < _PYDANTIC_2
    for path, value, key, certain in _typed(config):
        if _unquoted(value, key) is None and not _fits(value, key, lenient and path[-1] != "nvme_path"):
            offload = dotted(path) in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM)
            wanted = 'a block, such as {"device": "cpu"}' if offload else _wanted(key)
            yield Problem(
                path,
                f"{dotted(path)} is {quote(value)}, which {'stops the run' if certain else 'DeepSpeed may misread'}",
                f"Write {wanted}.",
                severity=None if certain else WARNING,
            )
        elif isinstance(value, bool) and key.checked and dotted(path) in _NO_BOOLEAN:
            message = f"{dotted(path)} is {quote(value)}, which recent releases refuse"
            yield Problem(
                path, message, "Write a number.", severity=None if config.job.deepspeed >= (0, 19, 3) else WARNING
            )
    betas = config.get("optimizer.params.betas")
    pair = isinstance(betas, list) and len(betas) >= 2 and all(map(is_number, betas))
    if config.has("optimizer.params.betas") and config.optimizer and betas != AUTO and not pair:
        yield Problem("optimizer.params.betas", f"betas is {quote(betas)}, which stops the run", "Write two numbers.")


@rule(
    ERROR,
    Example({f"{OFFLOAD_OPTIMIZER}.device": "CPU"}, "deepspeed"),
    {f"{OFFLOAD_OPTIMIZER}.device": "cpu"},
    symptom="Input should be",
)
def invalid_value(config: Config) -> Iterator[Problem]:
    """A value is out of range, or is not one of its key's choices."""
    for path, value, key, _ in _typed(config):
        name, number = dotted(path), as_number(value)
        refusal = f"{name} is {quote(value)}, which stops the run"
        if key.choices and value is not None:
            read = value.lower() if isinstance(value, str) and name in _ANY_CASE else _unquoted(value, key)
            if (value if read is None else read) not in key.choices:
                guess = closest(value, map(str, key.choices)) if isinstance(value, str) else None
                sure = guess is not None and guess == value.strip().lower() and guess in key.choices
                fix = f'Write "{guess}".' if sure else f"Write {_wanted(key)}."
                severity = None if config.schema.exact or name == STAGE else WARNING
                yield Problem(path, refusal, fix, Write(guess) if sure else None, severity=severity)
        elif key.type in ("int", "float") and number is not None:
            bounds = [(test, words, getattr(key, field)) for field, (test, words) in _BOUNDS.items()]
            bounds = [bound for bound in bounds if bound[2] is not None]
            if not all(test(number, limit) for test, _, limit in bounds):
                wanted = " and ".join(f"{words} {limit:g}" for _, words, limit in bounds)
                yield Problem(path, refusal, f"Write a number that is {wanted}.")


@rule(
    ERROR,
    Example({f"{ZERO}.stage3_prefetch_bucket_size": 943718.4}),
    {f"{ZERO}.stage3_prefetch_bucket_size": 943718},
    symptom="got a number with a fractional part",
)
def not_an_integer(config: Config) -> Iterator[Problem]:
    """A key that takes a whole number has a fraction.

    DeepSpeed rounded these down until 0.15.0. `1e9` is a whole number and is fine, but `1e20` is too large to convert.
    """
    for path, value, key, _ in _typed(config):
        if key.type != "int" or not isinstance(value, float) or (key.checked and config.job.deepspeed < _PYDANTIC_2):
            continue
        if not math.isfinite(value) or abs(value) >= 2**63:
            yield Problem(path, f"{quote(value)} is too large for {dotted(path)}", "Write 1e18 or less.")
        elif not value.is_integer():
            size = path[0] == ZERO and value > 1  # rounding a size changes no result, and rounding a count might
            message = f"{dotted(path)} is {quote(value)}, and DeepSpeed needs a whole number"
            yield Problem(path, message, f"Write {max(int(value), 1)}.", Write(int(value)) if size else None)


@rule(ERROR, Example({CLIPPING: "1.0"}, "deepspeed"), {CLIPPING: 1.0}, symptom="not supported between instances")
def quoted_value(config: Config) -> Iterator[Problem]:
    """A number or boolean is in quotes.

    DeepSpeed converts some keys, which makes this a note. It uses the others as written, so that a number crashes and
    `"false"` counts as true. The Trainer and accelerate convert nothing: they do not see `"stage": "3"` as ZeRO-3.
    """
    for path, value, key, certain in _typed(config):
        meant = _unquoted(value, key)
        if meant is not None:
            severity, effect = _effect_of_quotes(config, dotted(path), value, key, certain)
            message = f"{dotted(path)} is the text {quote(value)}: {effect}"
            yield Problem(path, message, f"Write {quote(meant)}, without quotes.", Write(meant), severity=severity)


def _effect_of_quotes(config: Config, name: str, value: str, key: Key, certain: bool) -> tuple[Severity, str]:
    frontend = config.job.frontend
    if name == STAGE and config.job.deepspeed < _PYDANTIC_2:
        return ERROR, "DeepSpeed refuses it"
    if name == STAGE and frontend != "deepspeed" and config.stage == 3:
        return ERROR, "accelerate does not see ZeRO-3, so every rank loads the whole model and saves empty weights"
    if name in ("fp16.enabled", "bf16.enabled") and frontend == "trainer":
        return ERROR, "it never equals the TrainingArguments value, so the Trainer stops after the model has loaded"
    if key.checked:
        if key.type == "int" and not re.fullmatch(r"\s*[-+]?\d[\d_]*(\.0+)?\s*", value):
            return ERROR, "DeepSpeed refuses it"
        return NOTE, "DeepSpeed converts it, but other tools may not"
    if key.type == "bool" and name not in ("wall_clock_breakdown", "flops_profiler.enabled"):
        if as_boolean(value):
            return NOTE, "it works, but only because any text counts as true"
        return ERROR if certain else WARNING, "any text counts as true"
    return (ERROR, "the run crashes on it") if certain else (WARNING, "DeepSpeed crashes if it comes to use it")
