"""Sizes an "auto" reduce bucket from the model.

Symptom: one reduce-scatter for each weight.
Cause: the Trainer and accelerate fill in the hidden size squared, which holds one matrix at most. All versions.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime.limits import GROUP_BYTES
from zero3_shim.upstream import engines


def plan_start(model: nn.Module, config: Any) -> Iterator[Change]:
    written = engines.as_written(config)
    filled = written["zero_optimization"].get("reduce_bucket_size")
    if filled is None or engines.users_number(written, "reduce_bucket_size") is not None:
        return
    trained = sum(getattr(param, "ds_numel", param.numel()) for param in model.parameters() if param.requires_grad)
    size = min(trained, GROUP_BYTES // engines.training_dtype(config).itemsize)
    if size > filled:
        action = f'"auto" reduce_bucket_size is {size:,}, not {int(filled):,}'
        yield Change("", action, functools.partial(engines.set_reduce_bucket, config, size))
