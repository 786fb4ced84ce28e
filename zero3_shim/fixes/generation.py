"""Makes one `generate()` one pass, so that each rank stops when its own text ends.

Symptom: a hang when ranks generate different lengths, or finished ranks computing tokens that they throw away.
Cause: transformers keeps ranks together only if the ZeRO-3 config existed when the call was made. All versions.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime import calls
from zero3_shim.runtime.attachments import has_stock_method, set_method
from zero3_shim.runtime.model import runtime_of


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    for name, module in model.named_modules():
        if has_stock_method(module, "generate") and runtime_of(module) is not None:
            action = "generate() may end at a different length on each rank"
            yield Change(name, action, functools.partial(set_method, module, "generate", _generate))


def _generate(module: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    runtime = runtime_of(module)
    if runtime is None:
        return stock(*args, **kwargs)
    if "synced_gpus" in inspect.signature(stock).parameters:
        # With the guard, a finished rank serves the others instead.
        kwargs["synced_gpus"] = not runtime.cache.guarded
    runtime.refresh()
    with calls.using([], runtime.cache, "generate"):
        return stock(*args, **kwargs)
