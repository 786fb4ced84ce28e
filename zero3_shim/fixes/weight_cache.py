"""Keeps weights whole between passes where that costs no memory at the peak, or only memory measured to be free.

Symptom: LoRA, gradient accumulation, evaluation and `generate()` spend most of their time gathering.
Cause: stock ZeRO-3 gathers every weight again for each pass, though it has not changed. All versions.
"""

from collections.abc import Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime.model import runtimes_within


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    for runtime in runtimes_within(model):
        if not runtime.cache.may_borrow:
            yield Change(
                "", "unchanged weights stay whole between passes, as far as there is room", runtime.keep_weights
            )
