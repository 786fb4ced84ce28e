"""The three batch keys: train_batch_size = micro batch x accumulation steps x world size."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE
from zero3_shim.validate.config import ACCUMULATION, BATCH, MICRO_BATCH, Config
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO


@rule(
    ERROR,
    Example({MICRO_BATCH: ABSENT}, "deepspeed"),
    {MICRO_BATCH: 1},
    symptom="Either train_batch_size or train_micro_batch_size_per_gpu",
)
def batch_size_missing(config: Config) -> Iterator[Problem]:
    """DeepSpeed needs a batch size in the config, under the Trainer and for inference too."""
    if all(config.get(key) in (ABSENT, None) for key in (BATCH, MICRO_BATCH)):
        value = "1" if config.job.frontend == "deepspeed" else '"auto"'
        yield Problem(
            MICRO_BATCH, "no batch size is given, so DeepSpeed refuses the config", f'Add "{MICRO_BATCH}": {value}.'
        )


def _count(config: Config, key: str, argument: str = "") -> int | None:
    value = config.job.args.get(argument) if config.get(key) == AUTO else config.number(key)
    return value if isinstance(value, int) and value > 0 else None


@rule(
    ERROR,
    Example({BATCH: 32, MICRO_BATCH: 2, ACCUMULATION: 4}, "deepspeed", world_size=1),
    {BATCH: ABSENT},
    symptom="Check batch related parameters",
)
def batch_size_product(config: Config) -> Iterator[Problem]:
    """`train_batch_size` must be the micro batch x the accumulation steps x the world size.

    DeepSpeed works out a key that is missing, but the Trainer and accelerate set missing accumulation steps to 1.
    Without `--world-size`, a batch size that fits only one world size is a note.
    """
    batch = _count(config, BATCH)
    if batch is None:
        return
    factors = {
        "micro batch": _count(config, MICRO_BATCH, "per_device_train_batch_size"),
        "accumulation steps": _count(config, ACCUMULATION, "gradient_accumulation_steps"),
        "world size": config.world_size,
    }
    if config.job.frontend != "deepspeed" and not config.has(ACCUMULATION):
        factors["accumulation steps"] = 1
    product = 1
    for factor in factors.values():
        product *= factor or 1
    unknown = [name for name, factor in factors.items() if factor is None]
    arithmetic = " x ".join(f"{name} {factor}" for name, factor in factors.items() if factor)
    fix = f'Delete "{BATCH}", and DeepSpeed works it out from the other two.'
    if not unknown and batch != product:
        yield Problem(BATCH, f"{BATCH} is {batch} but {arithmetic} = {product}, so DeepSpeed refuses the config", fix)
    elif batch % product:
        yield Problem(BATCH, f"{BATCH} {batch} is no multiple of {arithmetic}, so DeepSpeed refuses the config", fix)
    elif unknown == ["world size"] and config.job.world_size is None:
        message = f"this config starts only at world size {batch // product}"
        yield Problem(BATCH, message, f"Pass --world-size to check. {fix}", severity=NOTE)
