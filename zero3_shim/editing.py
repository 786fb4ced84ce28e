"""`gathered`: a block of code in which weights are whole, and writes to them last."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar

import torch
from deepspeed.runtime.zero import GatheredParameters
from torch import nn

from zero3_shim.runtime import calls, traffic
from zero3_shim.runtime.weights import weight_of
from zero3_shim.upstream import partitions

Model = TypeVar("Model", bound=nn.Module)


@contextlib.contextmanager
def gathered(module: Model) -> Iterator[Model]:
    """Make all of `module`'s weights whole, on every rank. Every rank must enter it.

    On leaving, rank 0's values become the weights, in the optimizer's fp32 copy too. If the block raises, its changes
    are dropped. Without ZeRO-3 it does nothing.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"zero3_shim.gathered takes a torch.nn.Module, not {type(module).__name__}")
    params = [param for param in module.parameters() if partitions.is_partitioned(param)]
    weights = list(filter(None, map(weight_of, params)))
    with GatheredParameters([param for param in params if weight_of(param) is None], modifier_rank=0):
        if not weights:
            yield module
            return
        calls.show(weights, "", patient=True)
        try:
            yield module
            with torch.no_grad():
                traffic.write(weights, [weight.param.data for weight in weights])
        finally:
            calls.hide(weights)
            for weight in weights:
                weight.drop()
