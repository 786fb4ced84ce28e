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

from zero3_shim.compat import partitions, sites
from zero3_shim.compat.modules import is_partitioned, own_parameters
from zero3_shim.compat.pretrained import BUILDS_ON_META
from zero3_shim.interpose import Around, Registry
from zero3_shim.loading.shards import Shards


class Quantized(Exception):
    """transformers does not partition a quantised model while loading it, and neither can these hooks."""


@contextlib.contextmanager
def without_zero3() -> Iterator[Registry]:
    """Yields a registry that is undone at the end."""
    with contextlib.closing(Registry()) as wraps, partitions.outside_zero_init():
        wraps.replace(integration, sites.ANNOUNCEMENT, None)
        yield wraps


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
        shards.adopt_built(model)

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

    def open_safetensors(original: Any, file: Any, *args: Any, **kwargs: Any) -> Any:
        files.append(os.fspath(file))
        return _Reopened(functools.partial(original, file, *args, **kwargs))

    def refuse_quantizer(*args: Any, **kwargs: Any) -> None:
        raise Quantized

    hooks: list[tuple[Any, sites.Site, Around]] = [
        (PreTrainedModel, sites.POST_INIT, post_init),
        (PreTrainedModel, sites.INITIALIZE, initialize_weights),
        (nn.Module, sites.LOAD_STATE, load_module),
        (nn.Module, sites.LIST_STATE, list_tensors),
        (modeling_utils, sites.READ_FILE, open_file),
        (modeling_utils, sites.OPEN_SAFETENSORS, open_safetensors),
        (modeling_utils, sites.OLD_SET_TENSOR, load_tensor),
        (modeling_utils, sites.EMPTY_WEIGHTS, lambda *args, **kwargs: contextlib.nullcontext()),
        (HfQuantizer, sites.QUANTIZER, refuse_quantizer),
    ]
    if BUILDS_ON_META:
        from transformers import core_model_loading

        hooks += [
            (core_model_loading, sites.SET_TENSOR, load_tensor),
            (PreTrainedModel, sites.INIT_CONTEXT, _build_for_real),
            (PreTrainedModel, sites.FILL_MISSING, _keep_missing),
        ]
    # The loader's reading threads would run ahead and fill the memory with weights that are still whole.
    one_thread = mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1", HF_ENABLE_PARALLEL_LOADING="0")
    with one_thread, without_zero3() as wraps:
        for owner, site, hook in hooks:
            if hasattr(owner, site.attribute):
                wraps.wrap(owner, site, hook)
        wraps.add(sites.NEW_MODULE, nn.modules.module.register_module_module_registration_hook(module_built).remove)
        with shards:
            yield files


@contextlib.contextmanager
def _loading_into(module: nn.Module, shards: Shards) -> Iterator[None]:
    """Loaders either copy into a parameter, which gathers it, or put a new one in its place."""
    shards.release()
    shards.partition(module.parameters(recurse=False))
    before = dict(own_parameters(module))
    yield
    shards.release(loading=True)
    for name, param in own_parameters(module).items():
        if param is not None and not is_partitioned(param):
            own_parameters(module)[name] = shards.load(before.get(name), param)


def _build_for_real(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """On the meta device a constructor's buffers and tensor attributes lose their values."""
    contexts = [context for context in original(*args, **kwargs) if not isinstance(context, torch.device)]
    return [*contexts, _weights_left_unset()]


def _keep_missing(original: Any, model: nn.Module, missing: Iterable[str], *args: Any, **kwargs: Any) -> None:
    """The original swaps them for empty ones. They keep their values, but like those they become trainable."""
    params = dict(model.named_parameters(remove_duplicate=False))
    for name in params.keys() & set(missing):
        params[name].requires_grad_(params[name].is_floating_point())


@contextlib.contextmanager
def _weights_left_unset() -> Iterator[None]:
    """Constructors initialise everything but parameters, and leave the random generator as it was."""
    from transformers import initialization

    def unless_parameter(function: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else function(tensor, *args, **kwargs)

    with torch.random.fork_rng(devices=[]), initialization.no_init_weights(), contextlib.closing(Registry()) as wraps:
        for name, function in initialization.TORCH_INIT_FUNCTIONS.items():
            site = sites.INITIALIZERS._replace(name=name)
            wraps.replace(nn.init, site, functools.partial(unless_parameter, function))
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
