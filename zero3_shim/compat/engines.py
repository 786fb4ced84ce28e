"""A DeepSpeed engine and its config, in each release."""

import gc
import inspect
from collections.abc import Callable, Mapping
from importlib.util import find_spec
from operator import attrgetter
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from torch import nn

from zero3_shim.compat.stage3 import is_gathering_hook

as_written: Callable[[Any], dict[str, Any]] = attrgetter("_param_dict")  # of a parsed config
config_of: Callable[[Any], Any] = attrgetter("_config")  # an engine


def zero3_arguments(construct: Any, *args: Any, **kwargs: Any) -> tuple[nn.Module, Any] | None:
    """The model and parsed config in a call to the engine's constructor, if the config is for ZeRO-3."""
    given = inspect.signature(construct).bind(*args, **kwargs).arguments
    config = given.get("config_class")
    return (given["model"], config) if getattr(config, "zero_optimization_stage", 0) == 3 else None


def running_engine(model: nn.Module) -> Any:
    """The ZeRO-3 engine that `model` is, or that started on it before it was patched."""
    if isinstance(model, DeepSpeedEngine):
        return model if model.zero_optimization_stage() == 3 else None
    if not any(map(is_gathering_hook, model._forward_hooks.values())):
        return None
    for found in reversed(gc.get_objects()):
        if issubclass(type(found), DeepSpeedEngine) and "module" in found._modules and model in found.module.modules():
            return found
    return None


def gather_on_save_setting(config: Mapping[str, Any]) -> bool | None:
    zero = config.get("zero_optimization", {})
    keys = ("stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save")
    return next((zero[key] for key in keys if isinstance(zero.get(key), bool)), None)


def training_dtype(config: Any) -> torch.dtype:
    if hasattr(config, "bfloat16_config"):
        bf16, fp16 = config.bfloat16_config.enabled, config.float16_config.enabled
    else:
        bf16, fp16 = config.bfloat16_enabled, config.fp16_enabled
    return torch.bfloat16 if bf16 else torch.half if fp16 else torch.float


def kept_in_fp32(model: nn.Module, config: Any) -> set[int]:
    """Ids of the tensors that this DeepSpeed keeps in fp32 because the model lists them."""
    if not find_spec("deepspeed.runtime.keep_in_fp32"):
        return set()
    from deepspeed.runtime.keep_in_fp32 import keep_in_fp32_pattern, tensors_to_keep_in_fp32

    pattern = keep_in_fp32_pattern(model, config.keep_in_fp32_modules, training_dtype(config))
    return set() if pattern is None else {id(tensor) for _, tensor, _ in tensors_to_keep_in_fp32(model, pattern)}
