"""Lets ranks run different modules, and names the place when their paths cannot be reconciled.

Symptom: a hang, or wrong numbers and then a hang, with routed experts, skipped towers, LayerDrop or `generate()`.
Cause: ZeRO-3 pairs collectives between ranks by order alone. All versions.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime.model import runtimes_within


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    for runtime in runtimes_within(model):
        if not runtime.cache.guarded:
            action = "ranks agree on each gather and reduction, so they may run different modules"
            yield Change("", action, functools.partial(setattr, runtime.cache, "guarded", True))
