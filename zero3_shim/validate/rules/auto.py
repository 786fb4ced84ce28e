"""Who fills in "auto". DeepSpeed never does."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, WARNING
from zero3_shim.validate.config import (
    ACCUMULATION,
    BATCH,
    CLIPPING,
    GATHER_ON_SAVE,
    MICRO_BATCH,
    OFFLOAD_OPTIMIZER,
    OFFLOAD_PARAM,
    STAGE,
    ZERO,
    Config,
)
from zero3_shim.validate.edits import Delete, Edit, Rename
from zero3_shim.validate.job import HUGGING_FACE
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.rules.types import ALWAYS_USED
from zero3_shim.validate.values import AUTO, KeyPath, dotted, walk

_PREFETCH = f"{ZERO}.stage3_prefetch_bucket_size"
_SIZES = (f"{ZERO}.reduce_bucket_size", _PREFETCH, f"{ZERO}.stage3_param_persistence_threshold")
_OFFLOAD = [f"{block}{key}" for block in (OFFLOAD_OPTIMIZER, OFFLOAD_PARAM) for key in ("", ".device", ".nvme_path")]
_HAVE_OWN_RULES = {STAGE, *_OFFLOAD}
_FILLED_BY_ACCELERATE = {
    *(BATCH, MICRO_BATCH, ACCUMULATION, CLIPPING, GATHER_ON_SAVE, "fp16.enabled", "bf16.enabled", "steps_per_print"),
    *(f"optimizer.params.{name}" for name in ("lr", "weight_decay")),
    *(f"scheduler.params.{name}" for name in ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")),
    *_SIZES,
    *_HAVE_OWN_RULES,
}
_FILLED_BY_TRAINER = _FILLED_BY_ACCELERATE | {"optimizer.params.betas", "optimizer.params.eps"}
_SWITCHES = ("fp16.enabled", "bf16.enabled", "prescale_gradients")


def _autos(config: Config) -> Iterator[KeyPath]:
    return (path for path, value in walk(config.values) if value == AUTO)


@rule(
    ERROR,
    Example({f"{ZERO}.sub_group_size": AUTO}),
    {f"{ZERO}.sub_group_size": 1e9},
    symptom="not found in kwargs",
    frontends=HUGGING_FACE,
)
def auto_not_filled(config: Config) -> Iterator[Problem]:
    """Only some keys may be `"auto"`, and accelerate stops on any other after the model has loaded.

    Both front ends fill the three batch keys, `gradient_clipping`, `fp16.enabled`, `bf16.enabled`, the optimizer's `lr`
    and `weight_decay`, the warm-up scheduler's settings, `reduce_bucket_size`, `stage3_prefetch_bucket_size` and
    `stage3_param_persistence_threshold`. The Trainer also fills `betas` and `eps`.
    """
    trainer = config.job.frontend == "trainer"
    filled = set(_FILLED_BY_TRAINER if trainer else _FILLED_BY_ACCELERATE)
    if trainer and config.job.transformers < (5, 0, 0):
        filled |= {"amp.enabled", "amp.opt_level"}
    if not trainer and not config.has(MICRO_BATCH):
        filled.remove(BATCH)
    for path in _autos(config):
        name = ".".join(path)
        if name in filled or any("." in part for part in path):
            continue
        key = config.schema.keys.get(path)
        prefixed = f"stage3_{path[-1]}"
        edit: Edit | None = None
        if f"{ZERO}.{prefixed}" in _SIZES and path[:-1] == (ZERO,) and not config.has((ZERO, prefixed)):
            fix, edit = f'Write "{prefixed}", the spelling that is filled.', Rename(prefixed)
        elif name == BATCH:
            fix = f'Add "{MICRO_BATCH}": "auto".'
        else:
            fix = "Write a value, or delete the key to get DeepSpeed's default."
            edit = Delete() if key and key.checked and key.type == "int" and path[0] == ZERO else None
        message = f'nothing fills "auto" for {dotted(path)}, so accelerate stops after the model has loaded'
        yield Problem(path, message, fix, edit)


@rule(
    ERROR,
    Example({CLIPPING: AUTO}, "deepspeed"),
    {CLIPPING: 1.0},
    symptom="not supported between instances",
    frontends=("deepspeed",),
)
def auto_without_frontend(config: Config) -> Iterator[Problem]:
    """`deepspeed.initialize` does not fill `"auto"`; the Trainer and accelerate do.

    The batch keys, `gradient_clipping` and the optimizer's and scheduler's settings crash. Most others fall back to
    their defaults, which is a warning. Before 0.17.1, `"auto"` switches fp16 or bf16 on.
    """
    fix = "Write a value. If the Trainer or accelerate reads this file, say so with --frontend."
    for path in _autos(config):
        name, key = dotted(path), config.schema.keys.get(path)
        if name in _HAVE_OWN_RULES or path[:2] == (ZERO, "zenflow"):
            continue
        used = key is not None and name in ALWAYS_USED and name not in _SWITCHES
        if used or path[:2] in (("optimizer", "params"), ("scheduler", "params")):
            yield Problem(path, f'nothing fills "auto" for {name}, so the run crashes', fix)
        elif key and key.checked:
            default = "off" if path[-1] == "enabled" else "at DeepSpeed's default"
            yield Problem(path, f'nothing fills "auto", so {name} stays {default}', fix, severity=WARNING)
        elif key and key.type in ("bool", "float"):
            effect = "counts as true" if key.type == "bool" else "stays text"
            harmful = name in _SWITCHES
            yield Problem(path, f'nothing fills "auto", so {name} {effect}', fix, severity=None if harmful else WARNING)


@rule(
    ERROR,
    Example({_PREFETCH: AUTO}, deepspeed="0.18.2", transformers="4.44.0"),
    {_PREFETCH: 15_000_000},
    symptom="got a number with a fractional part",
    since=(0, 15, 0),
    frontends=HUGGING_FACE,
)
def auto_prefetch_fraction(config: Config) -> Iterator[Problem]:
    """Old front ends fill `stage3_prefetch_bucket_size` with a fraction, which DeepSpeed now refuses.

    transformers before 4.45 and accelerate before 0.31 write 0.9 x hidden_size squared, unrounded. Only a hidden size
    that is a multiple of 10 gets through.
    """
    job = config.job
    by_trainer = job.frontend == "trainer" and config.stage == 3
    library, release, mended = (
        ("transformers", job.transformers, (4, 45)) if by_trainer else ("accelerate", job.accelerate, (0, 31))
    )
    if config.get(_PREFETCH) == AUTO and release < mended:
        yield Problem(
            _PREFETCH,
            f'{library} {release} fills "auto" with a fraction, which DeepSpeed {job.deepspeed} refuses after the '
            "model has loaded",
            f"Write int(0.9 * hidden_size**2), or upgrade {library} to {mended[0]}.{mended[1]} or later.",
        )
