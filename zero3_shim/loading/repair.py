"""Repairs a model that the stock loader left wrong, or stops, where that can be told after the fact.

- transformers 5 builds a model on the meta device. A custom model's non-persistent buffers come out as uninitialised
  memory, and its tensor attributes stay on meta. They are taken from a second, weightless run of its constructor.
- Under ZeRO-3, transformers 4 loads persistent buffers on rank 0 alone, or on no rank. They are read again.
- Under ZeRO-3, transformers 5 has a loader of its own that can skip weights, which then stay random. That raises.
"""

import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.modeling_utils import PreTrainedModel

from zero3_shim.compat import pretrained
from zero3_shim.compat.modules import is_partitioned, non_persistent_names, own_buffers, partitioned_parameters
from zero3_shim.compat.partitions import whole_shape
from zero3_shim.compat.tensors import version_of
from zero3_shim.loading import checkpoint
from zero3_shim.loading.loader import without_zero3
from zero3_shim.loading.shards import same_values
from zero3_shim.plans import Change, Target, refusal
from zero3_shim.runtime.context import context

logger = logging.getLogger("zero3_shim")


def plan(target: Target) -> Iterator[Change]:
    for prefix, model in _outermost_pretrained(target.model):
        if model in context.load_checked:
            continue
        if partitioned_parameters(model):
            yield from _skipped_weights(prefix, model)
            yield from _skipped_buffers(prefix, model)
        elif pretrained.was_loaded_on_meta(model) and _is_custom(model):
            yield from _lost_on_meta(prefix, model)
        yield Change(prefix, "", functools.partial(context.load_checked.add, model))


def _outermost_pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost_pretrained(child, f"{prefix}{name}.")


def _is_custom(model: nn.Module) -> bool:
    """transformers' own models recompute their buffers in `_init_weights`. Layers added since were never on meta."""
    models = [type(module) for module in model.modules() if isinstance(module, PreTrainedModel)]
    return any(not kind.__module__.startswith("transformers.") for kind in models)


def _looks_uninitialised(values: torch.Tensor, expected: torch.Tensor) -> bool:
    """Fresh memory is zeros, and used memory mostly holds what no program would mean as a number."""
    sizes = values[values != expected].double().abs()
    return not values.any() or bool((sizes.isnan() | (sizes > 1e12) | ((sizes > 0) & (sizes < 1e-25))).any())


def _unwritten_tensors(model: nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Attributes on meta, and non-persistent buffers that nothing has written to, with their module's path."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield path, name, value
        for name in sorted(non_persistent_names(module)):
            buffer = own_buffers(module).get(name)
            if buffer is not None and not buffer.is_meta and not buffer.is_inference() and version_of(buffer) == 0:
                yield path, name, buffer


def _lost_on_meta(prefix: str, model: Any) -> Iterator[Change]:
    suspects = list(_unwritten_tensors(model))
    if not suspects:
        return
    try:
        with without_zero3(), torch.random.fork_rng(devices=[]), torch.device("cpu"), init_empty_weights(False):
            rebuilt = type(model)(copy.deepcopy(model.config))
    except Exception as error:
        names = ", ".join(f"{prefix}{path}.{name}".lstrip(".") for path, name, _ in suspects[:5])
        warning = (
            f"zero3_shim: transformers' loader may have left {names} without values, and {type(model).__name__}"
            f"(config) cannot be run to recompute them ({error!r}). Set them in the model's _init_weights."
        )
        yield Change(prefix, "", functools.partial(logger.warning, warning))
        return
    modules = dict(rebuilt.named_modules())
    for path, name, tensor in suspects:
        real = getattr(modules.get(path), name, None)
        if not isinstance(real, torch.Tensor) or real.is_meta or real.shape != tensor.shape:
            continue
        real = real.detach().to(tensor.dtype)
        target = prefix + f"{path}.{name}".lstrip(".")
        if tensor.is_meta:
            restore = functools.partial(setattr, model.get_submodule(path), name, real)
            yield Change(target, "recomputed: loading left it on the meta device", restore)
        elif same_values(real, tensor.cpu()):
            continue
        elif model in context.just_loaded or _looks_uninitialised(tensor.cpu(), real):
            yield Change(target, "recomputed: loading left it uninitialised", functools.partial(tensor.copy_, real))
        else:
            warning = (
                f"zero3_shim: {target} is not what {type(model).__name__}'s constructor makes, and is kept. If "
                "you did not set it, transformers' loader left it uninitialised: load with zero3_shim.from_pretrained."
            )
            yield Change(target, "", functools.partial(logger.warning, warning))


def _skipped_weights(prefix: str, model: nn.Module) -> Iterator[Change]:
    params = {name: param for name, param in model.named_parameters() if is_partitioned(param)}
    unloaded = {name for name, param in params.items() if not hasattr(param, pretrained.LOADED_MARK)}
    if not pretrained.BUILDS_ON_META or len(unloaded) in (0, len(params)):  # all of them: it was not loaded at all
        return
    readers = checkpoint.read_lazily(checkpoint.files_on_disk(model))
    skipped = checkpoint.converted_names(model, readers) & unloaded
    for name, tensor, found in checkpoint.sources(model, readers):
        if name in unloaded:
            saved = found[0]()
            if saved.shape == whole_shape(tensor) and not checkpoint.holds(tensor, saved):
                skipped.add(name)
    if skipped:
        first, kind = prefix + min(skipped), type(model).__name__
        message = (
            f"zero3_shim: transformers' ZeRO-3 loader skipped {len(skipped)} of {kind}'s weights, such as "
            f"{first}: they are in the checkpoint, but hold random values. Load it with "
            f"zero3_shim.from_pretrained({kind}, name), or pass skip=['loading'] if you replaced them."
        )
        yield refusal(first, RuntimeError(message))


def _skipped_buffers(prefix: str, model: nn.Module) -> Iterator[Change]:
    if pretrained.BUILDS_ON_META:
        return
    saved_names = model.state_dict().keys()
    # Constructors fill statistics and routing biases with one value; a buffer that holds more has been set.
    blank = {name for name, buffer in model.named_buffers() if name in saved_names and len(buffer.unique()) == 1}
    found = checkpoint.sources(model, checkpoint.read_lazily(checkpoint.files_on_disk(model))) if blank else []
    weights = [(tensor, read) for _, tensor, (read, *_) in found if tensor.ndim and is_partitioned(tensor)]
    witness = max(weights, key=lambda pair: len(checkpoint.local_piece(pair[0])[1]), default=None)
    if witness is None or not checkpoint.holds(witness[0], witness[1]()):
        return  # built from the checkpoint's config, but not loaded from it
    for name, buffer, (read, *_) in found:
        if name in blank and read().shape == buffer.shape and not checkpoint.holds(buffer, read()):
            action = "read from the checkpoint: the ZeRO-3 loader skipped it"
            yield Change(prefix + name, action, functools.partial(buffer.copy_, read()))
