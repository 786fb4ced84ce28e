"""Keeps rotary frequencies and similar fp32 state exact in a bf16 or fp16 run.

Symptom: none, but a worse model; positions far into a sequence get the wrong angles.
Cause: up to 0.19.1 the engine casts every buffer to the training type, and `zero.Init` casts the tensors that
constructors make. Casting back does not restore the bits, so rounded state is built again.
"""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zero3_shim.fixes.change import Change
from zero3_shim.fixes.rebuilding import Rebuilder
from zero3_shim.fixes.roaming import HALF, Widened, adopt
from zero3_shim.upstream import engines, partitions

_examined: "weakref.WeakKeyDictionary[nn.Module, dict[str, torch.dtype]]" = weakref.WeakKeyDictionary()
_before_engine: "weakref.WeakKeyDictionary[nn.Module, list[tuple[str, nn.Module, str, Tensor]]]"
_before_engine = weakref.WeakKeyDictionary()


def plan_start(model: nn.Module, config: Any) -> Iterator[Change]:
    if not engines.casts_buffers_on_request(config):
        _before_engine[model] = [
            (path, m, name, t.data) for path, m, name, t in _buffers(model) if t.dtype == torch.float
        ]
    yield from ()


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    if engine is not None:
        for path, module, name, exact in _before_engine.pop(model, ()):
            # Normalisation kernels update their statistics in place, in the type of their weights.
            if getattr(module, name).dtype in HALF and "running_mean" not in module._buffers:
                yield Change(
                    path, "kept in fp32, which the engine rounded", functools.partial(_set, module, name, exact)
                )
        return
    if partitions.inside_zero_init():  # a constructor would be rounded again; the engine's start is soon enough
        return
    built_in = next((p.dtype for p in model.parameters() if partitions.is_partitioned(p) and p.dtype in HALF), None)
    rebuilder = Rebuilder(model)
    for path, module, name, buffer in _buffers(model):
        half = buffer.dtype if buffer.dtype in HALF else built_in
        computed = name in module._non_persistent_buffers_set or "freq" in name  # the rest comes from the checkpoint
        if half is None or not computed or buffer.dim() == 0 or _examined.get(module, {}).get(name) == buffer.dtype:
            continue
        if (rebuilt := rebuilder.unrounded(path, buffer, half)) is None:
            _examined.setdefault(module, {})[name] = buffer.dtype
        else:
            yield Change(
                path, "built again in fp32: it had been rounded", functools.partial(_set, module, name, rebuilt)
            )


def _buffers(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    for prefix, module in model.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer.is_floating_point() and not buffer.is_meta:
                yield f"{prefix}.{name}".lstrip("."), module, name, buffer


def _set(module: nn.Module, name: str, exact: Tensor) -> None:
    old: Any = module._buffers[name]
    new = exact.as_subclass(Tensor).to(old.device, copy=True)
    module._buffers[name] = adopt(new, Widened if old.dtype in HALF else type(old))
    _examined.setdefault(module, {})[name] = new.dtype
