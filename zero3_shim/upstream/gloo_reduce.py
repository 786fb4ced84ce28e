"""A reduce-scatter for gloo, whose own is an all-reduce of a copy: twice the bytes on the wire."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.runtime.zero import stage3
from torch import Tensor

from zero3_shim.upstream.partitions import compute_device


@contextlib.contextmanager
def in_place_of_deepspeeds(group: Any) -> Iterator[None]:
    stock = stage3.reduce_scatter_coalesced
    device = compute_device()
    # Only on the CPU: a device would hold the received copy, which gloo's own keeps on the host.
    if (
        device.type == "cpu"
        and isinstance(group._get_backend(device), dist.ProcessGroupGloo)
        and hasattr(torch, "_chunk_cat")
    ):
        stage3.reduce_scatter_coalesced = average_and_scatter
    try:
        yield
    finally:
        stage3.reduce_scatter_coalesced = stock


def average_and_scatter(tensors: Sequence[Tensor], group: Any = None) -> list[Tensor]:
    """This rank's part of the mean of each tensor, without padding."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    if len(tensors) == 1 and tensors[0].numel() % ranks == 0:
        sent = tensors[0].view(ranks, -1)
    else:
        sent = torch._chunk_cat([tensor.view(-1) for tensor in tensors], 0, ranks)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent.div_(ranks), group=group)  # divided first, so that fp16 does not overflow
    mean = received[0]
    for part in received[1:]:
        mean += part
    sizes = [-(-tensor.numel() // ranks) for tensor in tensors]
    parts = zip(mean.split(sizes), tensors, strict=True)
    return [part[: max(tensor.numel() - rank * len(part), 0)] for part, tensor in parts]
