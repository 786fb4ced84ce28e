"""Runs transformers' ordinary loader, the one that it uses without ZeRO-3, and partitions each weight as it arrives."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import modeling_utils
from transformers.integrations import deepspeed as integration
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer

from zero3_shim.upstream.load_shards import Shards, is_partitioned, outside_zero_init

# transformers 5 builds the whole model on the meta device; 4 puts only parameters there, if anything.
BUILDS_ON_META = hasattr(PreTrainedModel, "_move_missing_keys_from_meta_to_device")
DTYPE_ARGUMENT = "dtype" if hasattr(modeling_utils, "_get_dtype") else "torch_dtype"


class Quantized(Exception):
    """transformers does not partition a quantised model while loading it, and neither can these hooks."""


def zero3_config() -> dict[str, Any] | None:
    """The DeepSpeed config that TrainingArguments or accelerate has announced, if it is for ZeRO-3."""
    return integration.deepspeed_config() if integration.is_deepspeed_zero3_enabled() else None


@contextlib.contextmanager
def without_zero3() -> Iterator[None]:
    with mock.patch.object(integration, "_hf_deepspeed_config_weak_ref", None), outside_zero_init():
        yield


@contextlib.contextmanager
def ordinary_loader(shards: Shards) -> Iterator[list[str]]:
    """Inside, `from_pretrained` loads into `shards`. Yields the list of checkpoint files that it opens."""
    files: list[str] = []

    def module_built(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if module is not None:
            shards.release()
            shards.partition(module.parameters(recurse=False))
        if isinstance(module, PreTrainedModel):
            files.clear()  # a constructor loaded a part of the model from a checkpoint of its own

    def post_init(original: Any, model: nn.Module) -> None:
        original(model)
        shards.release()
        shards.partition(model.parameters(recurse=False))
        shards.keep_listed_in_fp32(model)

    def initialize_weights(original: Any, model: nn.Module, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        shards.release()
        original(model, module, *args, **kwargs)
        shards.release(restore_loaded=True)

    def load_module(original: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        with _loading_into(module, shards):
            original(module, *args, **kwargs)

    def load_tensor(original: Any, model: nn.Module, name: str, *args: Any, **kwargs: Any) -> None:
        with _loading_into(model.get_submodule(name.rpartition(".")[0]), shards):
            original(model, name, *args, **kwargs)

    def list_tensors(original: Any, *args: Any, **kwargs: Any) -> None:
        with shards.paused():
            original(*args, **kwargs)

    def open_file(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        files.append(os.fspath(file))
        return original(file, *args, **kwargs)

    def open_safetensors(original: Any, *args: Any, **kwargs: Any) -> Any:
        return open_file(lambda *_, **__: _Reopened(lambda: original(*args, **kwargs)), *args)

    def refuse_quantizer(*args: Any, **kwargs: Any) -> None:
        raise Quantized

    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (PreTrainedModel, "post_init", post_init),
        (PreTrainedModel, "_initialize_weights", initialize_weights),
        (nn.Module, "_load_from_state_dict", load_module),
        (nn.Module, "_save_to_state_dict", list_tensors),
        (modeling_utils, "load_state_dict", open_file),
        (modeling_utils, "safe_open", open_safetensors),
        (modeling_utils, "set_module_tensor_to_device", load_tensor),
        (modeling_utils, "init_empty_weights", lambda *args, **kwargs: contextlib.nullcontext()),
        (HfQuantizer, "__init__", refuse_quantizer),
    ]
    with contextlib.ExitStack() as stack:
        if BUILDS_ON_META:
            from transformers import core_model_loading

            hooks += [
                (core_model_loading, "set_param_for_module", load_tensor),
                (PreTrainedModel, "get_init_context", _build_for_real),
                (PreTrainedModel, "_move_missing_keys_from_meta_to_device", _keep_missing),
            ]
        for owner, name, hook in hooks:
            if hasattr(owner, name):
                stack.enter_context(_wrapped(owner, name, hook))
        # Its reading threads would run ahead and fill the memory with weights that are still whole.
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", HF_ENABLE_PARALLEL_LOADING="0"))
        stack.enter_context(without_zero3())
        stack.enter_context(nn.modules.module.register_module_module_registration_hook(module_built))
        stack.enter_context(shards)
        yield files


def _wrapped(owner: Any, name: str, hook: Callable[..., Any]) -> Any:
    """Calls to `owner.name` go to `hook(original, ...)`."""
    member = vars(owner).get(name) or getattr(owner, name)
    original = member.__func__ if isinstance(member, classmethod) else member

    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    return mock.patch.object(owner, name, classmethod(call) if isinstance(member, classmethod) else call)


@contextlib.contextmanager
def _loading_into(module: nn.Module, shards: Shards) -> Iterator[None]:
    """Loaders either copy into a parameter, which gathers it, or put a new one in its place."""
    shards.release()
    shards.partition(module.parameters(recurse=False))
    before = dict(module._parameters)
    yield
    shards.release(loading=True)
    for name, param in module._parameters.items():
        if param is not None and not is_partitioned(param):
            module._parameters[name] = shards.load(before.get(name), param)


def _build_for_real(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """On the meta device a constructor's buffers and tensor attributes lose their values."""
    contexts = [context for context in original(*args, **kwargs) if not isinstance(context, torch.device)]
    return [*contexts, weights_left_unset()]


def _keep_missing(original: Any, model: nn.Module, missing: Iterable[str], *args: Any, **kwargs: Any) -> None:
    """The original swaps them for empty ones. They keep their values, but like those they become trainable."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for name in params.keys() & set(missing):
        params[name].requires_grad_(params[name].is_floating_point())


@contextlib.contextmanager
def weights_left_unset() -> Iterator[None]:
    """Constructors initialise everything but parameters, and leave the random generator as it was."""
    from transformers import initialization

    def unless_parameter(function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else function(tensor, *args, **kwargs)

    functions = initialization.TORCH_INIT_FUNCTIONS
    guarded: Any = {name: functools.partial(unless_parameter, function) for name, function in functions.items()}
    with torch.random.fork_rng(devices=[]), initialization.no_init_weights(), mock.patch.multiple(nn.init, **guarded):
        yield


class _Reopened:
    """A safetensors file that is mapped afresh for each tensor, so that pages once read do not stay resident."""

    def __init__(self, open_file: Callable[[], Any], key: str | None = None, target: Any = None) -> None:
        self._open_file, self._key, self._target = open_file, key, target or open_file()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)

    def __enter__(self) -> "_Reopened":
        return self

    def __exit__(self, *error: object) -> None:
        self._target.__exit__(*error)

    def get_slice(self, key: str) -> "_Reopened":
        return _Reopened(self._open_file, key, self._target.get_slice(key))

    def __getitem__(self, index: Any) -> torch.Tensor:
        with self._open_file() as file:
            return file.get_tensor(self._key)[index]
