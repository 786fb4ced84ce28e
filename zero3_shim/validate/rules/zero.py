"""The ZeRO stage, saving, precision and communication."""

from collections.abc import Iterator

from zero3_shim.findings import ERROR, NOTE, WARNING
from zero3_shim.validate.config import GATHER_ON_SAVE, STAGE, ZERO, Config
from zero3_shim.validate.edits import Write
from zero3_shim.validate.job import HUGGING_FACE
from zero3_shim.validate.rule import Example, Problem, rule
from zero3_shim.validate.values import ABSENT, AUTO

_HPZ = f"{ZERO}.zero_hpz_partition_size"
_QUANTIZED = f"{ZERO}.zero_quantized_weights"
_LEAVES = f"{ZERO}.leaf_module.classes"
_GATHER_SPELLINGS = (
    GATHER_ON_SAVE,
    f"{ZERO}.gather_16bit_weights_on_model_save",
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save",
)


@rule(
    ERROR,
    Example({ZERO: ABSENT}),
    {ZERO: {"stage": 2}},
    symptom="Please specify the ZeRO optimization config",
    frontends=HUGGING_FACE,
)
def zero_block_missing(config: Config) -> Iterator[Problem]:
    """The Trainer and accelerate need a `zero_optimization` block, even for stage 0."""
    if not config.has(ZERO) or isinstance(config.get(ZERO), bool):
        yield Problem(ZERO, f"accelerate refuses a config without a {ZERO} block", f'Write "{ZERO}": {{"stage": 3}}.')


@rule(WARNING, Example({STAGE: AUTO}), {STAGE: 3})
def stage_unset(config: Config) -> Iterator[Problem]:
    """A missing stage is 0, which is no ZeRO. `"auto"` is 2 under the Trainer and accelerate, and 0 without them."""
    if config.has_block(ZERO) and config.get(STAGE) in (ABSENT, AUTO):
        cause = '"auto" does not choose a stage' if config.has(STAGE) else "no stage is given"
        yield Problem(
            STAGE, f"{cause}: this trains at ZeRO stage {config.stage}", 'Write "stage": 3, or the one you mean.'
        )


@rule(WARNING, Example({GATHER_ON_SAVE: ABSENT}), {GATHER_ON_SAVE: True}, frontends=HUGGING_FACE)
def weights_not_gathered_on_save(config: Config) -> Iterator[Problem]:
    """At stage 3, saving a model file needs `stage3_gather_16bit_weights_on_model_save`.

    Without it the Trainer writes DeepSpeed's shards and no model, and accelerate raises, after the training is done.
    `"auto"` means false. Leave it off only if you convert shards with `zero_to_fp32.py`.
    """
    if config.stage != 3 or any(config.is_on(path) for path in _GATHER_SPELLINGS):
        return
    path = next((path for path in _GATHER_SPELLINGS if config.has(path)), GATHER_ON_SAVE)
    trainer = config.job.frontend == "trainer"
    effect = "the Trainer saves shards and no model file" if trainer else "accelerate raises when it saves the model"
    yield Problem(
        path,
        f"the weights are not gathered on saving, so after training {effect}",
        f'Write "{path.removeprefix(f"{ZERO}.")}": true.',
        Write(True) if config.get(path) in (ABSENT, AUTO) else None,
    )


@rule(
    ERROR,
    Example({"fp16.enabled": True, "bf16.enabled": True}, "deepspeed"),
    {"fp16": ABSENT},
    symptom="cannot be simultaneously enabled",
)
def fp16_and_bf16(config: Config) -> Iterator[Problem]:
    """fp16 and bf16 are both on, in the config or between the config and the job."""
    if config.precision_on("fp16") and config.precision_on("bf16"):
        path = "bf16.enabled" if config.is_on("bf16.enabled") and not config.is_on("fp16.enabled") else "fp16.enabled"
        fix = "Keep one: bf16 on Ampere and later GPUs, and fp16 on older ones."
        yield Problem(path, "fp16 and bf16 are both on, which is refused", fix)


@rule(
    ERROR,
    Example({"fp16.enabled": True, "fp16.loss_scale_window": 0}, "deepspeed"),
    {"fp16.loss_scale_window": 1000},
    symptom="loss_scale_window must be > 0",
)
def loss_scale_out_of_range(config: Config) -> Iterator[Problem]:
    """fp16's loss scale cannot be negative, and dynamic scaling needs a window and a floor above 0."""
    scale, release = config.number("fp16.loss_scale") or 0, config.job.deepspeed
    if scale < 0 and release >= (0, 18, 8):
        yield Problem("fp16.loss_scale", "DeepSpeed refuses a negative loss_scale", "Write 0 for dynamic scaling.")
    for name in ("loss_scale_window", "min_loss_scale")[: 2 if release >= (0, 19, 3) else 1]:
        value = config.number(f"fp16.{name}")
        if config.precision_on("fp16") and scale == 0 and value is not None and value <= 0:
            yield Problem(f"fp16.{name}", f"dynamic loss scaling fails with a {name} of {value}", "Delete the key.")


@rule(
    ERROR,
    Example({"prescale_gradients": True}, "deepspeed"),
    {"prescale_gradients": ABSENT},
    symptom="pre-scale gradients is not yet supported",
)
def refused_combination(config: Config) -> Iterator[Problem]:
    """DeepSpeed refuses this setting together with another, or with this stage.

    `prescale_gradients` and `gradient_predivide_factor` exclude `reduce_scatter`, which is on by default.
    `zero_quantized_gradients` needs it. `legacy_stage1` is always refused, and stage 3 refuses
    `"gradient_allreduce_op": "sum"` and `"compute_grad_norm": false`.
    """
    stage = config.stage
    scatters = stage in (2, 3) and config.is_on(f"{ZERO}.reduce_scatter", default=True)
    with_scatter = f"at ZeRO stage {stage} with reduce_scatter, which is on by default"
    refusals = {
        "prescale_gradients": (scatters and config.is_on("prescale_gradients"), with_scatter),
        "gradient_predivide_factor": (
            scatters and config.number("gradient_predivide_factor") not in (None, 1),
            with_scatter,
        ),
        f"{ZERO}.legacy_stage1": (bool(stage) and config.is_on(f"{ZERO}.legacy_stage1"), "at every stage"),
        "gradient_allreduce_op": (stage == 3 and config.text("gradient_allreduce_op").lower() == "sum", "at stage 3"),
        f"{ZERO}.compute_grad_norm": (
            stage in (0, 3) and not config.is_on(f"{ZERO}.compute_grad_norm", default=True),
            f"at stage {stage}",
        ),
        f"{ZERO}.zero_quantized_gradients": (
            stage == 3 and not scatters and config.is_on(f"{ZERO}.zero_quantized_gradients"),
            "without reduce_scatter",
        ),
    }
    for path, (refused, when) in refusals.items():
        if refused and config.knows(path):
            yield Problem(path, f"DeepSpeed refuses this value of {path} {when}", "Delete the key.")


@rule(ERROR, Example({_HPZ: 2}, world_size=3), {_HPZ: 3}, symptom="is not divisible by", since=(0, 10, 0))
def hpz_partition_size(config: Config) -> Iterator[Problem]:
    """The world size must be a multiple of `zero_hpz_partition_size`. A size above the world size is lowered to it."""
    size, world = config.number(_HPZ), config.world_size
    if config.stage == 3 and size and world and 1 < size < world and world % size:
        message = f"world size {world} is no multiple of {size}, so DeepSpeed crashes as it starts"
        yield Problem(_HPZ, message, "Write the number of GPUs in one node.")


@rule(
    WARNING,
    Example({_QUANTIZED: True, "bf16.enabled": True}, "deepspeed", "0.12.6"),
    {_QUANTIZED: ABSENT},
    since=(0, 10, 0),
    before=(0, 19, 6),
)
def quantized_weights_with_bf16(config: Config) -> Iterator[Problem]:
    """`zero_quantized_weights` with bf16 is reported to crash in the first forward pass.

    The weights come back from the gather as fp16 (deepspeedai/DeepSpeed#4886); 0.19.6 casts them. That needs a GPU to
    confirm, so it is a warning.
    """
    if config.stage == 3 and config.is_on(_QUANTIZED) and config.precision_on("bf16"):
        message = "quantized weights are restored as fp16, which is reported to crash a bf16 model's forward pass"
        yield Problem(_QUANTIZED, message, "Upgrade DeepSpeed to 0.19.6 or later, use fp16, or delete the key.")


@rule(NOTE, Example({_LEAVES: ["MyBlock"]}), {f"{ZERO}.leaf_module": ABSENT}, since=(0, 18, 0))
def leaf_classes_replace_defaults(config: Config) -> Iterator[Problem]:
    """`leaf_module.classes` replaces DeepSpeed's list of mixture-of-experts blocks, and does not add to it.

    An expert block that is not a leaf can hang the job. `zero3_shim.patch` finds such blocks by itself.
    """
    classes = config.get(_LEAVES)
    if config.stage == 3 and isinstance(classes, list) and not any("moe" in str(name).lower() for name in classes):
        message = "Mixtral's and Qwen's expert blocks are no longer leaves, so those models can hang"
        yield Problem(_LEAVES, message, "If the model has experts, add its expert block's class to the list.")
