"""Blocks of code in which weights are whole: the shim's `gathered`, and DeepSpeed's `GatheredParameters`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from deepspeed.runtime.zero import GatheredParameters, Init
from torch import nn

from zero3_shim.compat import sites
from zero3_shim.compat.modules import partitioned_parameters
from zero3_shim.runtime import collectives, scheduler
from zero3_shim.runtime.context import context
from zero3_shim.runtime.param import ShardedParam, sharded_param_of, sharded_params

Model = TypeVar("Model", bound=nn.Module)


@contextlib.contextmanager
def gathered(module: Model) -> Iterator[Model]:
    """Make all of `module`'s weights whole, on every rank. Every rank must enter it.

    On leaving, rank 0's values become the weights, in the optimizer's fp32 copy too. If the block raises, its changes
    are dropped. Without ZeRO-3 it does nothing.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"zero3_shim.gathered takes a torch.nn.Module, not {type(module).__name__}")
    params = sharded_params(module.parameters())
    with GatheredParameters(_deepspeeds(partitioned_parameters(module)), modifier_rank=0):
        if not params:
            yield module
            return
        scheduler.acquire(params, None, timed=False)
        try:
            yield module
            with torch.no_grad():
                collectives.write(params, [sharded.param.data for sharded in params])
        finally:
            for sharded in params:
                sharded.release()
                sharded.reshard()


def serve_deepspeeds_gathers() -> None:
    """`GatheredParameters`, and a parameter's `all_gather()` and `partition()`, all come down to these two."""
    context.wraps.wrap_once(Init, sites.ALL_GATHER, _all_gather)
    context.wraps.wrap_once(Init, sites.PARTITION, _partition)


def end_hold(sharded: ShardedParam) -> None:
    if sharded.held:
        sharded.held = False
        sharded.release()
        sharded.reshard()  # DeepSpeed discards a change that was not declared


def _all_gather(stock: Callable[..., Any], init: Any, param_list: Any, async_op: bool = False, **more: Any) -> Any:
    params = list(param_list)
    if to_hold := [sharded for sharded in sharded_params(params) if not sharded.held]:
        scheduler.acquire(to_hold, None, timed=False)
    for sharded in to_hold:
        sharded.held = True
    if rest := _deepspeeds(params):
        return stock(init, rest, async_op, **more)
    return [] if async_op else None


def _partition(stock: Callable[..., None], init: Any, param_list: Any, *args: Any, **kwargs: Any) -> None:
    params = list(param_list)
    for sharded in sharded_params(params):
        if kwargs.get("has_been_updated") and sharded.users:
            sharded.write(sharded.param.data)
        end_hold(sharded)
    stock(init, _deepspeeds(params), *args, **kwargs)


def _deepspeeds(params: list[Any]) -> list[Any]:
    return [param for param in params if sharded_param_of(param) is None]
