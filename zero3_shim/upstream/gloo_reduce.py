"""A reduce-scatter for gloo, whose own is an all-reduce of a copy: twice the bytes on the wire, and more in memory."""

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
    if isinstance(group._get_backend(compute_device()), dist.ProcessGroupGloo) and hasattr(torch, "_chunk_cat"):
        stage3.reduce_scatter_coalesced = _average_and_scatter
    try:
        yield
    finally:
        stage3.reduce_scatter_coalesced = stock


def _average_and_scatter(tensors: Sequence[Tensor], group: Any = None) -> list[Tensor]:
    """This rank's part of the mean of each tensor, without padding."""
    ranks, rank = dist.get_world_size(group), dist.get_rank(group)
    sent = torch._chunk_cat([tensor.view(-1) for tensor in tensors], 0, ranks)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent.div_(ranks), group=group)  # divided first, so that fp16 does not overflow
    mean = received[0]
    for part in received[1:]:
        mean += part
    sizes = [-(-tensor.numel() // ranks) for tensor in tensors]
    parts = zip(mean.split(sizes), tensors, strict=True)
    return [part[: max(tensor.numel() - rank * len(part), 0)] for part, tensor in parts]
