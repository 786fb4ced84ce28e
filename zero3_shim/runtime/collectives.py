"""The runtime's collectives, from both sides: asking the other ranks for one, and taking part in it."""

import atexit
import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from zero3_shim.compat import partitions, sites
from zero3_shim.runtime.context import PassKind, context
from zero3_shim.runtime.observe import logger, profiled
from zero3_shim.runtime.param import ShardedParam, still_sharded, wait_for_unshard
from zero3_shim.runtime.sync.protocol import ON_DEMAND, Coordinator, Level

if TYPE_CHECKING:
    from zero3_shim.runtime.model import ShardedModel

_MEASURE = "measure"


def coordinator() -> Coordinator:
    """One for the process, shared by all its models, since they share the process group."""
    if context.coordinator is None or context.coordinator.group is not dist.group.WORLD:
        context.coordinators_started += 1
        context.coordinator = Coordinator(_Worker(), context.coordinators_started)
        context.wraps.wrap_once(dist, sites.BARRIER, _barrier)
        context.wraps.wrap_once(dist, sites.DESTROY_GROUP, _destroy_group)
        atexit.register(_at_exit)
        context.wraps.add(sites.EXIT, functools.partial(atexit.unregister, _at_exit))
    return context.coordinator


def unshard_in_pass(params: Sequence[ShardedParam], kind: PassKind) -> None:
    """Have `params`, of one model, unsharded with their groups; and prefetch the groups that follow."""
    model, backward = params[0].model, kind is PassKind.BACKWARD
    needed, upcoming = model.cache.plan_unshard(params, backward)
    if needed or upcoming:
        order = -params[0].group.index if backward else params[0].group.index
        with profiled("unshard"), coordinator().guarded(model.options.rank_guard) as ranks:
            while still_sharded(params):
                ranks.ask(kind.value, _ids(still_sharded(needed)), order)
            wait_for_unshard(params)  # first, or computing would queue behind the next all-gather
            upcoming = still_sharded(upcoming)
            if on_nvme := [sharded for sharded in upcoming if partitions.is_on_nvme(sharded.param)]:
                model.cache.prefetcher.start_nvme_reads(on_nvme)
            elif upcoming:
                ranks.ask(kind.value, _ids(upcoming), order + 1)
    wait_for_unshard(params)


def unshard_on_demand(params: Sequence[ShardedParam], timed: bool) -> None:
    with profiled("unshard"):
        while missing := still_sharded(params):
            coordinator().ask(ON_DEMAND, _ids(missing), timed=timed)
        wait_for_unshard(params)


def measure_free_memory(model: "ShardedModel") -> None:
    with coordinator().guarded(model.options.rank_guard) as ranks:
        while model.cache.model_fits is None:
            ranks.ask(_MEASURE, _ids(model.cache.params[:1]))


def write(params: Sequence[ShardedParam], values: Sequence[torch.Tensor]) -> None:
    """Make rank 0's `values` those of `params`. All ranks must call it."""
    ranks = coordinator()
    ranks.meet(Level.TOGETHER, "a write to a partitioned weight", _ids(params))
    for sharded, value in zip(params, values, strict=True):
        if value.shape != sharded.shape:
            raise ValueError(
                f"zero3_shim: a partitioned weight of shape {tuple(sharded.shape)} cannot take the shape "
                f"{tuple(value.shape)}. Give the module a new nn.Parameter instead, before the engine starts."
            )
        with torch.inference_mode(False):
            whole = value.to(sharded.empty, copy=value.is_inference()).contiguous()
        with ranks.own_collectives():
            dist.broadcast(whole.view(-1).view(torch.uint8), 0)
        stays_unsharded = sharded.unsharded is not None or sharded.persistent
        sharded.write(whole)
        if not stays_unsharded:
            sharded.reshard()


class _Worker:
    def perform(self, name: str, ids: list[int]) -> None:
        for model, params in _by_model(ids).items():
            if name == _MEASURE:
                model.cache.measure_free_memory()
            else:
                logger.debug("all-gather (%s) of weights %s", name, ids)
                model.cache.all_gather(params, on_demand=name == ON_DEMAND)

    def reduce(self, ids: list[int]) -> None:
        for model, params in _by_model(ids).items():
            logger.debug("reduce-scatter of weights %s", ids)
            model.link.reducer.reduce_scatter(params)

    def digest(self) -> int:
        # A model that is no longer used leaves each rank's memory at its own time.
        return sum(model.cache.digest() for model in context.models if model.optimizer or model.cache.numel)

    def reshard_all(self) -> None:
        for model in context.models:
            model.cache.reshard(sharded for sharded in model.cache.params if not sharded.persistent)


def _ids(params: Sequence[ShardedParam]) -> list[int]:
    return [sharded.id for sharded in params]


def _by_model(ids: list[int]) -> dict[Any, list[ShardedParam]]:
    found: dict[Any, list[ShardedParam]] = {}
    for sharded in (context.params[number] for number in ids):
        found.setdefault(sharded.model, []).append(sharded)
    return found


def _barrier(stock: Callable[..., Any], group: Any = None, async_op: bool = False, *args: Any, **kwargs: Any) -> Any:
    """`if rank == 0: save(); barrier()` works only if the waiting ranks hand over their shards."""
    ranks = context.coordinator
    if ranks and ranks.usable and not async_op and dist.get_world_size(group) == dist.get_world_size():
        ranks.barrier()
    return stock(group, async_op, *args, **kwargs)


def _destroy_group(stock: Callable[..., None], group: Any = None) -> None:
    ranks = context.coordinator
    if ranks and ranks.usable and group in (None, ranks.group):
        ranks.close()
    stock(group)


def _at_exit() -> None:
    if ranks := context.coordinator:
        failed = hasattr(sys, "last_value")
        ranks.close() if ranks.usable and not failed else ranks.stop()
