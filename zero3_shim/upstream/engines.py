"""How a DeepSpeed engine starts, and what its config says."""

import functools
import gc
import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from importlib.util import find_spec
from typing import Any

import torch
from accelerate.utils import DeepSpeedPlugin
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn
from transformers.integrations import deepspeed as integration

from zero3_shim.upstream.stage3 import is_gathering_hook

# (key, value) of each zero_optimization setting that a front end has filled in for "auto".
_filled_in: set[tuple[str, Any]] = set()


@functools.cache
def around_engine_start(context: Callable[[nn.Module, Any, Any], AbstractContextManager[None]]) -> None:
    """Run each ZeRO-3 engine's constructor inside `context(model, engine, config)`, whichever front end calls it."""
    construct = DeepSpeedEngine.__init__

    @functools.wraps(construct)
    def __init__(engine: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(engine, *args, **kwargs).arguments
        if getattr(given.get("config_class"), "zero_optimization_stage", 0) != 3:
            return construct(engine, *args, **kwargs)
        with context(given["model"], engine, given["config_class"]):
            construct(engine, *args, **kwargs)

    DeepSpeedEngine.__init__ = __init__


@functools.cache
def remember_autos() -> None:
    """Lets `users_number` tell a number that a front end filled in from one that the user wrote."""

    def watch(owner: type, method: str, attribute: str) -> None:
        fill = getattr(owner, method)

        @functools.wraps(fill)
        def fill_and_remember(self: Any, *args: Any, **kwargs: Any) -> Any:
            zero = getattr(self, attribute).get("zero_optimization", {})
            autos = [key for key, value in zero.items() if value == "auto"]
            result = fill(self, *args, **kwargs)
            _filled_in.update((key, zero[key]) for key in autos)
            return result

        setattr(owner, method, fill_and_remember)

    watch(integration.HfTrainerDeepSpeedConfig, "trainer_config_finalize", "config")
    watch(DeepSpeedPlugin, "deepspeed_config_process", "deepspeed_config")


def running_engine(model: nn.Module) -> Any:
    """The ZeRO-3 engine that `model` is, or that started on it before it was patched."""
    if isinstance(model, DeepSpeedEngine):
        return model if model.zero_optimization_stage() == 3 else None
    if not any(map(is_gathering_hook, model._forward_hooks.values())):
        return None
    engines = [found for found in gc.get_objects() if issubclass(type(found), DeepSpeedEngine)]
    return next((e for e in reversed(engines) if "module" in e._modules and model in list(e.module.modules())), None)


def as_written(config: Any) -> dict[str, Any]:
    return config._param_dict


def config_of(engine: Any) -> Any:
    return engine._config


def announced_config() -> dict[str, Any] | None:
    """The ZeRO-3 config that TrainingArguments or accelerate has told transformers about."""
    return integration.deepspeed_config() if integration.is_deepspeed_zero3_enabled() else None


def withhold_announcement() -> Callable[[], None]:
    """Have transformers' models take their one-GPU paths until the result is called.

    Told of ZeRO-3, they run the layers that LayerDrop dropped, to keep ranks in step; some then use the output.
    """
    reference, integration._hf_deepspeed_config_weak_ref = integration._hf_deepspeed_config_weak_ref, None
    return functools.partial(setattr, integration, "_hf_deepspeed_config_weak_ref", reference)


def users_number(config: Mapping[str, Any], key: str) -> int | None:
    """A size in `zero_optimization`, unless it was left out or "auto"."""
    zero = config.get("zero_optimization", {})
    value = zero.get(key, zero.get(key.removeprefix("stage3_"), "auto"))
    return None if value == "auto" or (key, value) in _filled_in else int(float(value))


def set_reduce_bucket(config: Any, size: int) -> None:
    config.zero_config.reduce_bucket_size = size


def gather_on_save_setting(config: Mapping[str, Any]) -> bool | None:
    zero = config.get("zero_optimization", {})
    keys = ("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
    return next((zero[key] for key in keys if isinstance(zero.get(key), bool)), None)


def enable_gather_on_save(config: Any) -> None:
    config.zero_config.gather_16bit_weights_on_model_save = True


def training_dtype(config: Any) -> torch.dtype:
    if hasattr(config, "bfloat16_config"):
        bf16, fp16 = config.bfloat16_config.enabled, config.float16_config.enabled
    else:
        bf16, fp16 = config.bfloat16_enabled, config.fp16_enabled
    return torch.bfloat16 if bf16 else torch.half if fp16 else torch.float


def casts_buffers_on_request(config: Any) -> bool:
    return getattr(config, "buffer_dtype", None) is not None


def kept_in_fp32(model: nn.Module, config: Any) -> set[int]:
    """Ids of the tensors that this DeepSpeed keeps in fp32 because the model lists them."""
    if not find_spec("deepspeed.runtime.keep_in_fp32"):
        return set()
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

    pattern = keep_in_fp32_pattern(model, config.keep_in_fp32_modules, training_dtype(config))
    return set() if pattern is None else {id(tensor) for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)}


def own_gathering_reason(engine: Any) -> str | None:
    """A feature in use that schedules gathers and reductions for itself."""
    written = as_written(engine._config)
    zero = written.get("zero_optimization", {})
    features = {
        "DeepCompile": written.get("compile", {}).get("deepcompile"),
        "the hybrid engine": written.get("hybrid_engine", {}).get("enabled"),
        "MiCS": zero.get("mics_shard_size", -1) > 0,
        "ZenFlow": zero.get("zenflow") is not None,
        "model or expert parallelism": engine.mp_world_size > 1 or engine.has_moe_layers,
    }
    return next((name for name, used in features.items() if used), None)
