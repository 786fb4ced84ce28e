"""Blocks of code in which weights are whole: the shim's `gathered`, and DeepSpeed's `GatheredParameters`."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import GatheredParameters, Init
from torch import Tensor, nn

from zero3_shim.compat import partitions, sites, stage3
from zero3_shim.compat.modules import partitioned_parameters
from zero3_shim.compat.tensors import raw_data
from zero3_shim.runtime import collectives, scheduler, writes
from zero3_shim.runtime.context import context
from zero3_shim.runtime.param import ShardedParam, ShardedState, sharded_param_of, sharded_params
from zero3_shim.runtime.revalidation import differing_from_shards
from zero3_shim.runtime.sync.messages import Level

Model = TypeVar("Model", bound=nn.Module)


@contextlib.contextmanager
def gathered(module: Model) -> Iterator[Model]:
    """Make all of `module`'s weights whole, on every rank. Every rank must enter it.

    On leaving, each weight takes the value of the lowest rank that wrote to it, in the optimizer's fp32 copy too. If
    the block raises, its changes are dropped. Without ZeRO-3 it does nothing.
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"zero3_shim.gathered takes a torch.nn.Module, not {type(module).__name__}")
    params = sharded_params(module.parameters())
    with _gathered_by_deepspeed(_deepspeeds(partitioned_parameters(module))):
        _begin_hold(params)
        for sharded in params:
            sharded.blocks += 1
        try:
            yield module
            _write_block(params)
        finally:
            for sharded in params:
                sharded.blocks -= 1
            _end_hold(params)


@contextlib.contextmanager
def _gathered_by_deepspeed(params: list[Any]) -> Iterator[None]:
    """DeepSpeed leaves its fp32 copy as it was, so its next step would undo the change."""
    with GatheredParameters(params, modifier_rank=0):
        yield
        for param in params:
            if optimizer := stage3.optimizer_of(param):
                dist.broadcast(param.data.view(-1).view(torch.uint8), 0)
                writes.update_master(optimizer, param, param.data.view(-1)[partitions.shard_range(param)], {})


def _write_block(params: list[ShardedParam]) -> None:
    if not params:
        return
    _unshard_again(params)
    touched = [sharded.id for sharded in params if sharded.was_touched()]
    by_rank = collectives.coordinator().meet(Level.TOGETHER, "the end of a `gathered` block", note=touched)
    touched_anywhere, touched_here = {number for ids in by_rank for number in ids}, set(touched)
    values: list[Tensor | None] = []
    for sharded in params:
        # A write through a pointer or NumPy leaves no trace, so an untouched weight takes rank 0's value.
        gives = sharded.id in touched_here if sharded.id in touched_anywhere else dist.get_rank() == 0
        values.append(raw_data.__get__(sharded.param) if gives else None)
    collectives.write(params, values)


def serve_deepspeeds_gathers() -> None:
    """`GatheredParameters`, and a parameter's `all_gather()` and `partition()`, all come down to these two."""
    context.wraps.wrap_once(Init, sites.ALL_GATHER, _all_gather)
    context.wraps.wrap_once(Init, sites.PARTITION, _partition)


def suspend_holds(params: Sequence[ShardedParam]) -> None:
    """The shards are about to change. DeepSpeed's holds end, as they do unpatched; `resume_holds` renews the rest."""
    holds = [sharded for sharded in params if sharded.held or sharded.blocks]
    _write_changes(holds)
    _end_deepspeeds_holds(holds)
    for sharded in holds:
        sharded.set_unsharded(None)


def resume_holds(params: Sequence[ShardedParam]) -> None:
    _unshard_again([sharded for sharded in params if sharded.blocks])


def _unshard_again(params: Sequence[ShardedParam]) -> None:
    collectives.unshard_on_demand(params)
    for sharded in params:
        sharded.update_state()


def _begin_hold(params: Sequence[ShardedParam]) -> None:
    if params:
        scheduler.acquire(params, None)
        context.holds.update(params)


def _end_hold(params: Sequence[ShardedParam]) -> None:
    for sharded in params:
        sharded.release()
        if not sharded.held and not sharded.blocks:
            context.holds.discard(sharded)
        sharded.reshard()  # with any change that was not written


def _end_deepspeeds_holds(params: Sequence[ShardedParam]) -> None:
    held = [sharded for sharded in params if sharded.held]
    for sharded in held:
        sharded.held = False
    _end_hold(held)


def _write_changes(params: Sequence[ShardedParam]) -> None:
    """Ranks that changed nothing must not go on before they know whether another did."""
    if not params or not collectives.coordinator().usable:
        return
    kind = scheduler.current_kind()
    if kind is None and not context.shards_exposed:
        for sharded in differing_from_shards(params):
            sharded.mark_touched()
    collectives.write_changes(params, kind)
    if kind is None:
        collectives.coordinator().meet(Level.END_OF_BLOCK)


def _all_gather(stock: Callable[..., Any], init: Any, param_list: Any, async_op: bool = False, **more: Any) -> Any:
    params = list(param_list)
    to_hold = [sharded for sharded in sharded_params(params) if not sharded.held]
    _begin_hold(to_hold)
    for sharded in to_hold:
        sharded.held = True
        scheduler.unshard_when_gradient_arrives(sharded)
    if rest := _deepspeeds(params):
        return stock(init, rest, async_op, **more)
    return [] if async_op else None


def _partition(stock: Callable[..., None], init: Any, param_list: Any, *args: Any, **kwargs: Any) -> None:
    params = list(param_list)
    ours = sharded_params(params)
    try:
        if kwargs.get("has_been_updated"):  # the caller has made the ranks agree
            for sharded in ours:
                if sharded.state is ShardedState.IN_USE:
                    writes.write(sharded, raw_data.__get__(sharded.param))
        else:
            _write_changes([sharded for sharded in ours if sharded.held and not sharded.blocks])
    finally:
        _end_deepspeeds_holds(ours)
    stock(init, _deepspeeds(params), *args, **kwargs)


def _deepspeeds(params: list[Any]) -> list[Any]:
    return [param for param in params if sharded_param_of(param) is None]
