"""Gathers weights when they are needed, by any code, and in groups.

Symptoms: a slow step; `'weight' must be 2-D` in a teacher; an empty `lm_head.weight` in a fused loss; a
`state_dict()`, merge or initialiser that silently acts on empty tensors; LoRA crashing in a leaf or a checkpoint.
Cause: ZeRO-3 gathers a weight only inside its owner's forward under an engine, one module at a time. All versions.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime import traffic
from zero3_shim.runtime.model import Runtime, runtimes_within
from zero3_shim.runtime.training import EngineLink
from zero3_shim.runtime.weights import weight_of
from zero3_shim.upstream import engines, partitions


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    params = [param for param in model.parameters() if partitions.is_partitioned(param)]
    runtimes = runtimes_within(model)
    if engine is None:
        done = len(runtimes) == 1 and all(map(weight_of, params))
        if not params or done or any(runtime.engine is not None for runtime in runtimes):
            return
    elif any(runtime.engine is engine for runtime in runtimes):
        return
    reason = None if engine is None else engines.own_gathering_reason(engine)
    if reason or not partitions.span_all_ranks(params):
        action = f"left to DeepSpeed, as are the fixes that build on it: {reason or 'model parallelism'} is in use"
        yield Change("", action, lambda: None)
    else:
        action = "weights are gathered in groups, wherever they are read or written"
        yield Change("", action, functools.partial(_install, model, engine))


def stand_down(model: nn.Module) -> None:
    """An engine must start on parameters as DeepSpeed made them, and with the memory that it would have had."""
    for runtime in runtimes_within(model):
        runtime.remove()
    for cache in traffic.caches:
        cache.give_back_room()


def _install(model: nn.Module, engine: Any) -> None:
    stand_down(model)
    if engine is None:
        Runtime(model, engines.announced_config() or {})
    else:
        EngineLink(engine)
