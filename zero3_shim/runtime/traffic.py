"""The work that ranks do for each other: fetching weights, reducing gradients, and writing to a weight."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator

from zero3_shim.runtime.cache import Cache
from zero3_shim.runtime.lockstep import LOOSE, TOGETHER, Lockstep
from zero3_shim.runtime.weights import Weight, by_id, wait_for
from zero3_shim.upstream import groups, partitions

# Gathering once for `generate()` may take this share of the memory that is free; the rest is for its KV cache.
_SHARE_OF_FREE_MEMORY = 1 / 3

caches: "weakref.WeakSet[Cache]" = weakref.WeakSet()
reducers: "weakref.WeakKeyDictionary[Cache, Any]" = weakref.WeakKeyDictionary()
_lockstep: Lockstep | None = None


def lockstep() -> Lockstep:
    """One for the process, shared by all its models, since they share the process group."""
    global _lockstep
    if _lockstep is None or _lockstep.group is not groups.world():
        _lockstep = Lockstep(_Worker())
    return _lockstep


@contextlib.contextmanager
def guarded(enabled: bool) -> Iterator[Lockstep]:
    """With the guard skipped, ranks are trusted to run the same passes."""
    steps = lockstep()
    before, steps.guarded = steps.guarded, enabled
    try:
        yield steps
    finally:
        steps.guarded = before


def fetch_for_call(weights: Sequence[Weight], kind: str) -> None:
    """Have `weights`, of one model, whole when this returns, with their groups; and begin on the groups that follow."""
    cache, backward = weights[0].cache, kind == "backward"
    now, later = cache.wanted_for(weights, backward)
    if now or later:
        with guarded(cache.guarded) as steps:
            order = weights[0].group.index * (-1 if backward else 1)
            while now and not steps.ask(kind, [weight.id for weight in now], order):
                now = [weight for weight in now if weight.missing] if any(w.missing for w in weights) else []
            wait_for(weights)  # first, or computing would queue behind the next gather
            later = [weight for weight in later if weight.missing]
            if on_nvme := [weight for weight in later if partitions.is_on_nvme(weight.param)]:
                cache.read_ahead(on_nvme)
            elif later:
                steps.ask(kind, [weight.id for weight in later], order + 1)
    wait_for(weights)


def fetch_loose(weights: Sequence[Weight], patient: bool = True) -> None:
    """Have just `weights` whole when this returns."""
    while missing := [weight.id for weight in weights if weight.missing]:
        lockstep().ask(LOOSE, missing, patient=patient)
    wait_for(weights)


def measure_room(cache: Cache) -> None:
    with guarded(cache.guarded) as steps:
        while cache.roomy is None:
            steps.ask("measure", cache.weights[0].id)


def write(weights: Sequence[Weight], values: Sequence[torch.Tensor]) -> None:
    """Make rank 0's `values` those of `weights`. All ranks must call it."""
    steps = lockstep()
    steps.meet(TOGETHER, "a write to a partitioned weight", [weight.id for weight in weights])
    for weight, value in zip(weights, values, strict=True):
        if value.shape != weight.param.ds_shape:
            raise ValueError(
                f"zero3_shim: a partitioned weight of shape {tuple(weight.param.ds_shape)} cannot take the shape "
                f"{tuple(value.shape)}. Give the module a new nn.Parameter instead, before the engine starts."
            )
        with torch.inference_mode(False):
            whole = value.to(weight.empty.device, weight.empty.dtype, copy=value.is_inference()).contiguous()
        with steps.own_collectives():
            dist.broadcast(whole.view(-1).view(torch.uint8), 0)
        was_cached = weight.whole is not None
        weight.store(whole)
        if not was_cached and not weight.persistent:
            weight.drop()


class _Worker:
    def perform(self, name: str, detail: Any) -> None:
        if name == "measure":
            return _measure(by_id[detail].cache)
        weights = [by_id[number] for number in detail]
        for cache in dict.fromkeys(weight.cache for weight in weights):
            cache.fetch([weight for weight in weights if weight.cache is cache], loose=name == LOOSE)

    def reduce(self, ids: list[int]) -> None:
        weights = [by_id[number] for number in ids]
        for cache in dict.fromkeys(weight.cache for weight in weights):
            reducers[cache]().reduce([weight for weight in weights if weight.cache is cache])

    def digest(self) -> int:
        # A model that is no longer used leaves each rank's memory at its own time.
        return sum(cache.digest() for cache in caches if cache.optimizer is not None or cache.size)

    def forget(self) -> None:
        for cache in caches:
            cache.drop(weight for weight in cache.weights if not weight.persistent)


def _measure(cache: Cache) -> None:
    accelerator, device = get_accelerator(), partitions.compute_device()
    free = accelerator.available_memory() if hasattr(accelerator, "available_memory") else 0
    if device.type == "cpu":  # the ranks of a host share its memory
        free //= dist.get_world_size()
    else:
        free += accelerator.memory_reserved() - accelerator.memory_allocated()
    least = torch.tensor(float(free), device=device)
    dist.all_reduce(least, dist.ReduceOp.MIN)
    needed = sum(weight.size * weight.empty.element_size() for weight in cache.weights)
    allowed = not cache.limits.live_is_users or cache.total <= cache.limits.live
    cache.roomy = allowed and needed <= least.item() * _SHARE_OF_FREE_MEMORY
