"""The `scheduler` block."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, WARNING
from zero3_shim.validate.config import Config
from zero3_shim.validate.edits import Write
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.optimizer import LEARNING_RATE
from zero3_shim.validate.values import ABSENT, AUTO, closest, dotted, is_number, quote

TYPE = "scheduler.type"
PEAK = "scheduler.params.warmup_max_lr"
WARMUP = "scheduler.params.warmup_num_steps"
TOTAL = "scheduler.params.total_num_steps"
_PARAMS = "scheduler.params"
_OWN = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
_TORCH = (
    *("ChainedScheduler", "ConstantLR", "CosineAnnealingLR", "CosineAnnealingWarmRestarts", "CyclicLR"),
    *("ExponentialLR", "LambdaLR", "LinearLR", "MultiStepLR", "MultiplicativeLR", "OneCycleLR", "PolynomialLR"),
    *("ReduceLROnPlateau", "SequentialLR", "StepLR"),
)
_WARM_UP = {TYPE: "WarmupLR", PEAK: 2e-5, WARMUP: 10}


@rule(
    ERROR,
    Example({**_WARM_UP, TYPE: "cosine"}, "deepspeed"),
    {TYPE: "WarmupLR"},
    symptom="does not recognize LR scheduler",
)
def unknown_scheduler(config: Config) -> Iterator[Problem]:
    """The scheduler's type is neither one of this DeepSpeed's nor a class in `torch.optim.lr_scheduler`.

    Plain DeepSpeed ignores a block that has no type at all, which is a warning.
    """
    name, plain = config.get(TYPE), config.job.frontend == "deepspeed"
    own = [name for name in _OWN if name in config.schema.signatures]
    choices = f"Write one of {', '.join(own)}" + ("." if plain else ", or delete the block to use the script's.")
    if config.has_block("scheduler") and name in (ABSENT, None):
        message = f"the scheduler block has no type, so {'it is ignored' if plain else 'training crashes'}"
        yield Problem(TYPE, message, choices, severity=WARNING if plain else None)
    elif isinstance(name, str) and name != AUTO and name not in (*own, *_TORCH):
        added, guess = config.schema.added("signatures", name), closest(name, [*own, *_TORCH], 0.85)
        yield Problem(
            TYPE,
            f"DeepSpeed {config.job.deepspeed} has no scheduler called {quote(name)}, and crashes as it starts",
            f"Upgrade DeepSpeed to {added} or later." if added else f'Did you mean "{guess}"?' if guess else choices,
            Write(guess) if guess and guess.lower() == name.lower() else None,
            severity=None if config.schema.exact else WARNING,
        )


@rule(
    ERROR,
    Example({**_WARM_UP, TYPE: "WarmupDecayLR"}, "deepspeed"),
    {TOTAL: 1000},
    symptom="missing 1 required positional argument",
)
def scheduler_parameters(config: Config) -> Iterator[Problem]:
    """The scheduler lacks a parameter that it needs, or has one that it does not take.

    WarmupCosineLR takes ratios of the optimizer's rate, and no `warmup_min_lr` or `warmup_max_lr`.
    """
    name = config.text(TYPE)
    signature = config.schema.signatures.get(name) if name in _OWN else None
    crash = "so DeepSpeed crashes as it starts"
    if (signature or name in _TORCH) and config.get(_PARAMS) in (ABSENT, None):
        yield Problem(_PARAMS, f"the scheduler has no params, {crash}", 'Add "params": { ... }, even if it is empty.')
    if not signature or not config.has_block(_PARAMS):
        return
    given = config.block(_PARAMS)
    for needed in signature.required:
        if needed not in given:
            yield Problem(f"{_PARAMS}.{needed}", f"{name} has no {needed}, {crash}", f'Add "{needed}" to its params.')
    for extra in given:
        if extra not in signature.accepted:
            guess = closest(extra, signature.accepted, 0.85)
            yield Problem(
                ("scheduler", "params", extra),
                f"{name} takes no {dotted((extra,))}, {crash}",
                f'Did you mean "{guess}"?' if guess else f"Delete it. {name} takes {', '.join(signature.accepted)}.",
                severity=None if config.schema.exact else WARNING,
            )


@rule(
    ERROR,
    Example({**_WARM_UP, WARMUP: 0}, "deepspeed"),
    {WARMUP: 1},
    symptom="warmup_num_steps must be a positive integer",
    since=(0, 19, 3),
)
def warmup_not_positive(config: Config) -> Iterator[Problem]:
    """`warmup_num_steps` must be a whole number above 0.

    Earlier releases raised anything lower to 2. transformers 4 fills `"auto"` with 0 when there is no warm-up, which
    is a warning unless `--arg warmup_steps` shows that there is one.
    """
    if not config.text(TYPE).startswith("Warmup"):
        return
    steps, job = config.get(WARMUP), config.job
    # hjson reads 1e3 as an integer, and json.load as a float.
    whole = config.number(WARMUP) if job.frontend == "deepspeed" else steps
    if is_number(steps) and (not isinstance(whole, int) or whole <= 0):
        nearest = max(int(config.number(WARMUP) or 0), 1)
        same = steps <= 0 or steps == nearest
        message = f"DeepSpeed {job.deepspeed} refuses warmup_num_steps {quote(steps)}"
        yield Problem(WARMUP, message, f"Write {nearest}.", Write(nearest) if same else None)
    elif steps == AUTO and job.frontend == "trainer" and job.transformers < (5,) and not job.args.get("warmup_steps"):
        message = f'without a warm-up, transformers {job.transformers} fills "auto" with 0, which DeepSpeed refuses'
        yield Problem(WARMUP, message, "Set warmup_steps to 1 or more in TrainingArguments.", severity=WARNING)


@rule(ERROR, Example({TYPE: "WarmupDecayLR", WARMUP: 2, TOTAL: 1000}, "deepspeed"), {PEAK: 2e-5})
def scheduler_overrides_rate(config: Config) -> Iterator[Problem]:
    """WarmupLR and WarmupDecayLR climb to `warmup_max_lr`, whatever the optimizer's rate is.

    It defaults to 1e-3, except that WarmupLR follows the optimizer from 0.17.2. A `warmup_max_lr` that is written and
    differs from the optimizer's rate is a warning.
    """
    name = config.text(TYPE)
    if name not in ("WarmupLR", "WarmupDecayLR") or not config.has_block(_PARAMS):
        return
    peak, rate = config.number(PEAK), config.number(LEARNING_RATE)
    if peak is not None and rate is not None and peak != rate:
        message = f"training warms up to {peak:g}, and the optimizer's lr of {rate:g} is ignored"
        yield Problem(PEAK, message, "Give both keys the rate that you mean.", severity=WARNING)
    rate = config.job.args.get("learning_rate") if rate is None else rate
    if not config.has(PEAK) and rate != 1e-3 and (name == "WarmupDecayLR" or config.job.deepspeed < (0, 17, 2)):
        value = '"auto"' if config.job.frontend != "deepspeed" else f"{rate:g}" if rate else "your learning rate"
        meant = f"{rate:g}" if rate is not None else "the optimizer's rate"
        yield Problem(
            PEAK, f"without warmup_max_lr, {name} trains at 1e-3, not at {meant}", f'Add "warmup_max_lr": {value}.'
        )
