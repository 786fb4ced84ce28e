"""Times the two collectives that ZeRO-3 spends its steps in, and checks what they return."""

import statistics
import time
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from zero3_shim.nodes.place import Place

_REPEATS = 5
_ENOUGH_SECONDS = 2  # on a slow link, fewer repeats


def time_collectives(store: "dist.Store", place: Place, backend: str, size: int, timeout: float) -> dict[str, float]:
    """The median seconds of each, on a whole tensor of `size` bytes."""
    device = torch.device("cuda", place.local_rank) if backend == "nccl" else torch.device("cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks = place.world_size
    dist.init_process_group(
        backend, store=store, rank=place.rank, world_size=ranks, timeout=timedelta(seconds=2 * timeout)
    )
    # torch 2.13 renamed both.
    all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    shard = torch.full((max(size // 4 // ranks, 1),), float(place.rank), device=device)
    whole = shard.new_empty(ranks * len(shard))
    seconds = {"all-gather": _median_seconds(lambda: all_gather(whole, shard), device)}
    if not (whole.view(ranks, -1) == torch.arange(ranks, device=device)[:, None]).all():
        raise RuntimeError("the all-gather returned wrong numbers")
    whole.remainder_(256)  # keeps the sums exact in float32
    seconds["reduce-scatter"] = _median_seconds(lambda: reduce_scatter(shard, whole), device)
    if not (shard == place.rank % 256 * ranks).all():
        raise RuntimeError("the reduce-scatter returned wrong numbers")
    return seconds


def _median_seconds(collective: Callable[[], object], device: torch.device) -> float:
    times: list[float] = []
    spent = torch.zeros(1, device=device)
    while len(times) <= _REPEATS and (len(times) < 2 or spent.item() < _ENOUGH_SECONDS):
        start = time.perf_counter()
        collective()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        dist.all_reduce(spent.fill_(sum(times)), dist.ReduceOp.MAX)  # so that all ranks stop together
    return statistics.median(times[1:])  # the first one also opens the connections
