"""Repairs a model that the stock loader left wrong, or stops, where that can be told after the fact.

- transformers 5 builds a model on the meta device. A custom model's non-persistent buffers come out as uninitialised
  memory, and its tensor attributes stay on meta. They are taken from a second, weightless run of its constructor.
- Under ZeRO-3, transformers 4 loads persistent buffers on rank 0 alone, or on no rank. They are read again.
- Under ZeRO-3, transformers 5 has a loader of its own that can skip weights, which then stay random. That raises.
"""

import functools
import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.upstream import load_checkpoint as checkpoint
from zero3_shim.upstream import load_traces as traces
from zero3_shim.upstream.load_shards import is_partitioned, local_piece, same_values, whole_shape

logger = logging.getLogger("zero3_shim")

# A model is judged once, as it comes from the loader: later changes are the user's.
_judged: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    for prefix, pretrained in traces.outermost_pretrained(model):
        if engine is not None or pretrained in _judged:
            continue
        _judged.add(pretrained)
        if any(map(is_partitioned, pretrained.parameters())):
            yield from _skipped_weights(prefix, pretrained)
            yield from _skipped_buffers(prefix, pretrained)
        elif traces.is_custom_and_built_on_meta(pretrained):
            yield from _lost_on_meta(prefix, pretrained)


def _lost_on_meta(prefix: str, model: nn.Module) -> Iterator[Change]:
    suspects = list(traces.unwritten_tensors(model))
    if not suspects:
        return
    try:
        rebuilt = traces.built_without_weights(model)
    except Exception as error:
        names = ", ".join(f"{prefix}{path}.{name}".lstrip(".") for path, name, _ in suspects[:5])
        logger.warning(
            "zero3_shim: transformers' loader may have left %s without values, and %s(config) cannot be run to "
            "recompute them (%r). Set them in the model's _init_weights.", names, type(model).__name__, error
        )  # fmt: skip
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
        elif not same_values(real, tensor.cpu()):
            yield Change(target, "recomputed: loading left it uninitialised", functools.partial(tensor.copy_, real))


def _skipped_weights(prefix: str, model: nn.Module) -> Iterator[Change]:
    unloaded = traces.weights_not_loaded(model)
    readers = checkpoint.read_lazily(checkpoint.files_on_disk(model)) if unloaded else {}
    skipped = checkpoint.converted_names(model, readers) & unloaded
    for name, tensor, found in checkpoint.sources(model, readers):
        if name in unloaded and (saved := found[0]()).shape == whole_shape(tensor):
            skipped |= set() if checkpoint.holds(tensor, saved) else {name}
    if skipped:
        first = prefix + min(skipped)
        yield Change(first, "stop: loading left it random", functools.partial(_refuse, model, first, len(skipped)))


def _refuse(model: nn.Module, first: str, count: int) -> None:
    _judged.discard(model)
    raise RuntimeError(
        f"zero3_shim: transformers' ZeRO-3 loader skipped {count} of {type(model).__name__}'s weights, such as "
        f"{first}: they are in the checkpoint, but hold random values. Load it with "
        f"zero3_shim.from_pretrained({type(model).__name__}, name), or pass skip=['loading'] if you replaced them."
    )


def _skipped_buffers(prefix: str, model: nn.Module) -> Iterator[Change]:
    if traces.BUILDS_ON_META:
        return
    saved_names = model.state_dict().keys()
    # Constructors fill statistics and routing biases with one value; a buffer that holds more has been set.
    blank = {name for name, buffer in model.named_buffers() if name in saved_names and len(buffer.unique()) == 1}
    found = checkpoint.sources(model, checkpoint.read_lazily(checkpoint.files_on_disk(model))) if blank else []
    weights = [(tensor, read) for _, tensor, (read, *_) in found if tensor.ndim and is_partitioned(tensor)]
    witness = max(weights, key=lambda pair: len(local_piece(pair[0])[1]), default=None)
    if witness is None or not checkpoint.holds(witness[0], witness[1]()):
        return  # built from the checkpoint's config, but not loaded from it
    for name, buffer, (read, *_) in found:
        if name in blank and read().shape == buffer.shape and not checkpoint.holds(buffer, read()):
            action = "read from the checkpoint: the ZeRO-3 loader skipped it"
            yield Change(prefix + name, action, functools.partial(buffer.copy_, read()))
