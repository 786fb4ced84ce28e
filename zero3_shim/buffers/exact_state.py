"""Keeps rotary frequencies and similar fp32 state exact in a bf16 or fp16 run.

Symptom: none, but a worse model; positions far into a sequence get the wrong angles.
Cause: up to 0.19.1 the engine casts every buffer to the training type, and `zero.Init` casts the tensors that
constructors make. Casting back does not restore the bits, so rounded state is built again.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zero3_shim.buffers.rebuilding import Rebuilder
from zero3_shim.buffers.roaming import HALF, Widened, adopt
from zero3_shim.compat import partitions
from zero3_shim.compat.modules import non_persistent_names, own_buffers, partitioned_parameters
from zero3_shim.plans import Change, Moment, Target
from zero3_shim.runtime.context import context


def plan(target: Target) -> Iterator[Change]:
    if target.moment is Moment.ENGINE_RUNNING:
        yield from _rounded_by_engine(target.model)
        return
    if not partitions.inside_zero_init():  # a constructor would be rounded again; the engine's start is soon enough
        yield from _rounded_earlier(target.model)
    if target.moment is Moment.ENGINE_STARTING and getattr(target.config, "buffer_dtype", None) is None:
        yield Change("", "", functools.partial(_remember_fp32, target.model))


def _remember_fp32(model: nn.Module) -> None:
    context.fp32_buffers[model] = {path: each.data for path, _, _, each in _buffers(model) if each.dtype == torch.float}


def _rounded_by_engine(model: nn.Module) -> Iterator[Change]:
    exact = context.fp32_buffers.get(model, {})
    for path, module, name, buffer in _buffers(model):
        # Normalisation kernels update their statistics in place, in the type of their weights.
        if path in exact and buffer.dtype in HALF and "running_mean" not in own_buffers(module):
            action = "kept in fp32, which the engine rounded"
            yield Change(path, action, functools.partial(_set, module, name, exact[path]))
    yield Change("", "", functools.partial(context.fp32_buffers.pop, model, None))


def _rounded_earlier(model: nn.Module) -> Iterator[Change]:
    built_in = next((param.dtype for param in partitioned_parameters(model) if param.dtype in HALF), None)
    rebuilder = Rebuilder(model)
    for path, module, name, buffer in _buffers(model):
        half = buffer.dtype if buffer.dtype in HALF else built_in
        computed = name in non_persistent_names(module) or "freq" in name  # the rest comes from the checkpoint
        if half is None or not computed or buffer.dim() == 0:
            continue
        rebuilt = rebuilder.unrounded(path, buffer, half)
        if rebuilt is not None:
            action = "built again in fp32: it had been rounded"
            yield Change(path, action, functools.partial(_set, module, name, rebuilt))


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for prefix, module in model.named_modules():
        for name, buffer in own_buffers(module).items():
            if buffer is not None and buffer.is_floating_point() and not buffer.is_meta:
                yield f"{prefix}.{name}".lstrip("."), module, name, buffer


def _set(module: nn.Module, name: str, exact: Tensor) -> None:
    old: Any = own_buffers(module)[name]
    new = exact.as_subclass(Tensor).to(old.device, copy=True)
    own_buffers(module)[name] = adopt(new, Widened if old.dtype in HALF else type(old))
