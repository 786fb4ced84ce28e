"""Tiny models, configs and front ends that the scenarios share. See docs/testing.md."""

import contextlib
import functools
import tempfile
from importlib.metadata import version

import deepspeed
import peft
import pytest
import torch
import transformers
from deepspeed.accelerator import get_accelerator
from packaging.specifiers import SpecifierSet

import zero3_shim
from zero3_shim.rehearse import trainer
from zero3_shim.rehearse.parity import (
    Outcome,
    differences,
    model_loss,
    to_device,
    train_plain,
    whole_weights,
)
from zero3_shim.rehearse.ranks import run_alone, run_ranks
from zero3_shim.rehearse.trainer import BatchTrainer

VOCABULARY = 67  # prime, so that no number of ranks divides the weights evenly


def has(**specifiers):
    """`has(deepspeed=">=0.15")`"""
    return all(version(name) in SpecifierSet(specifier) for name, specifier in specifiers.items())


def needs(**specifiers):
    return pytest.mark.skipif(not has(**specifiers), reason=f"needs {specifiers}")


# Keeps the default run short: on an older stack such a test runs only with `-m slow`.
slow_on_older_stacks = (lambda test: test) if has(deepspeed=">=0.20") else pytest.mark.slow


def device():
    return torch.device(get_accelerator().current_device_name())


def rank():
    return torch.distributed.get_rank()


def ds_config(offload="", dtype=torch.float, accumulation=1, clipping=0.0, **zero):
    """A ZeRO-3 config under which even tiny weights are partitioned. `offload` lists "param" and "optimizer"."""
    return {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clipping,
        "bf16": {"enabled": dtype == torch.bfloat16},
        "fp16": {"enabled": dtype == torch.half, **({"loss_scale": 8} if dtype == torch.half else {})},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": 3,
            "overlap_comm": True,
            "reduce_bucket_size": 4096,
            "stage3_prefetch_bucket_size": 4096,
            "stage3_param_persistence_threshold": 0,
            **{f"offload_{what}": {"device": "cpu"} for what in offload.split(",") if what},
            **zero,
        },
    }


# What the runtime keeps unsharded, as arguments for `ds_config`.
SIZES = {
    "kept": {"stage3_prefetch_bucket_size": 10**7, "reduce_bucket_size": 10**6},
    "kept in small groups": {},
    "streamed": {"stage3_max_reuse_distance": 0},
    "one module at a time": {
        "stage3_max_live_parameters": 0,
        "stage3_prefetch_bucket_size": 0,
        "reduce_bucket_size": 1,
    },
    "small weights persist": {"stage3_param_persistence_threshold": 300, "stage3_max_live_parameters": 6000},
}


def checkpointed(reentrant, wrap=lambda model: model):
    def enable(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model.enable_input_require_grads()
        return wrap(model)

    return enable


def tiny_lm(model_type="llama", **overrides):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 128,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "use_cache": False,
    }
    return transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    )


def lora(model, **options):
    """With random second matrices, so that the first ones have gradients from the start."""
    options = {"r": 3, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def text_batches(count=3, world_size=2, length=8):
    ids = torch.randint(3, VOCABULARY, (count, world_size, 2, length), generator=torch.Generator().manual_seed(1))
    return [[{"input_ids": rows, "labels": rows} for rows in by_rank] for by_rank in ids]


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def partitioned(build, config, seed=0):
    """`build()` under zero.Init, holding the weights that `seeded(build)` has."""
    # Once TrainingArguments exist, transformers would partition the model that the weights come from as well.
    announced = transformers.integrations.deepspeed
    config_reference, announced._hf_deepspeed_config_weak_ref = announced._hf_deepspeed_config_weak_ref, None
    weights = dict(seeded(build, seed).named_parameters())
    torch.manual_seed(seed)
    with deepspeed.zero.Init(config_dict_or_path=config, dtype=dtype_of(config)):
        model = build()
    announced._hf_deepspeed_config_weak_ref = config_reference
    for name, param in model.named_parameters():
        with deepspeed.zero.GatheredParameters([param], modifier_rank=0), torch.no_grad():
            param.copy_(weights[name])
    return model


def dtype_of(config):
    return torch.bfloat16 if config["bf16"]["enabled"] else torch.half if config["fp16"]["enabled"] else torch.float


def sgd(model, lr=0.1):
    """Unlike Adam, SGD shows a gradient of the wrong scale, and does not blow rounding up into a full step."""
    return torch.optim.SGD([param for param in model.parameters() if param.requires_grad], lr=lr)


def start_engine(model, config, optimizer=sgd):
    return deepspeed.initialize(model=model, optimizer=optimizer(model), config=config)[0]


def training_arguments(config, folder=None, kind=transformers.TrainingArguments, **overrides):
    """For the training that `train_plain` does by default."""
    settings = {
        "deepspeed": config,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": config["gradient_accumulation_steps"],
        "max_grad_norm": config["gradient_clipping"],
        "bf16": config["bf16"]["enabled"],
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "num_train_epochs": 1,
    }
    return trainer.training_arguments(folder or tempfile.mkdtemp(), kind, **settings | overrides)


def mean_over_ranks(losses):
    total = torch.tensor(losses, device=device())
    torch.distributed.all_reduce(total)
    return (total / torch.distributed.get_world_size()).tolist()


def train_engine(engine, batches, loss_of=model_loss):
    """This rank's part of what `train_plain` does, under a DeepSpeed engine."""
    dtype = torch.bfloat16 if engine.bfloat16_enabled() else torch.half if engine.fp16_enabled() else torch.float
    losses = []
    for by_rank in batches:
        loss = loss_of(engine, to_device(by_rank[rank()], engine.device, dtype))
        losses.append(loss.item())
        engine.backward(loss)
        engine.step()
    return Outcome(mean_over_ranks(losses), whole_weights(engine.module))


def train_with_engine(model, config, batches, loss_of=model_loss, optimizer=sgd):
    return train_engine(start_engine(model, config, optimizer), batches, loss_of)


def train_with_trainer(model, config, batches):
    with tempfile.TemporaryDirectory() as folder:
        model._transformers_zero3_init_used = True  # 4.44's Trainer refuses a model that was built by other means
        run = BatchTrainer(model, training_arguments(config, folder), batches)
        run.train()
    return Outcome(mean_over_ranks(run.take_losses()), whole_weights(model))


def train_with_accelerate(model, config, batches):
    from accelerate import Accelerator, DeepSpeedPlugin

    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(hf_ds_config=config))
    engine, optimizer = accelerator.prepare(model, sgd(model))
    for by_rank in batches:
        with accelerator.accumulate(engine) if has(accelerate=">=1") else contextlib.nullcontext():
            accelerator.backward(model_loss(engine, to_device(by_rank[rank()], device(), dtype_of(config))))
            optimizer.step()
    return Outcome(weights=whole_weights(model))


FRONT_ENDS = {"deepspeed": train_with_engine, "trainer": train_with_trainer, "accelerate": train_with_accelerate}


def assert_same(expected, actual, tolerance=1e-3):
    found = differences(expected, actual, tolerance)
    assert not found, found


def check_training(
    build,
    config=None,
    batches=None,
    *,
    skip=(),
    patch=True,
    zero_init=True,
    wrap=None,
    front_end="deepspeed",
    **options,
):
    """Train `wrap(build())` under ZeRO-3 and plainly, and assert that losses and weights agree.

    `wrap` runs outside zero.Init, as `get_peft_model` does. Raises RanksFailed if the ZeRO-3 run does not finish.
    """
    config, batches, timeout = config or ds_config(), batches or text_batches(), options.pop("timeout", 120)
    wrap = functools.partial(lambda wrap, model: seeded(lambda: wrap(model), 1), wrap or (lambda model: model))

    def plain():
        model = wrap(seeded(build)).train()
        optimizer = options.get("optimizer", sgd)(model)
        accumulation, clipping = config["gradient_accumulation_steps"], config["gradient_clipping"]
        return train_plain(model, batches, optimizer, accumulation, clipping, options.get("loss_of", model_loss))

    def under_zero3():
        model = wrap(partitioned(build, config) if zero_init else seeded(build)).train()
        if patch:
            zero3_shim.patch(model, skip=skip)
        return FRONT_ENDS[front_end](model, config, batches, **options)

    expected = run_alone(plain)
    for actual in run_ranks(under_zero3, len(batches[0]), timeout):
        assert_same(expected, actual, 1e-3 if dtype_of(config) == torch.float else 0.3)
