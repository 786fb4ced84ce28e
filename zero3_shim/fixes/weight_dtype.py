"""Casts weights that were added after loading to the training type.

Symptom: "mat1 and mat2 must have the same dtype" in a new head, or in LoRA's fp32 adapters, in a bf16 or fp16 run.
Cause: the engine casts nothing once any weight is partitioned. All versions that do not cast the whole model.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.upstream import engines, partitions

_CASTABLE = (torch.float, torch.half, torch.bfloat16)


def plan_start(model: nn.Module, config: Any) -> Iterator[Change]:
    dtype = engines.training_dtype(config)
    if dtype == torch.float or not partitions.has_partitions(model):
        return
    kept = engines.kept_in_fp32(model, config)
    for name, param in model.named_parameters():
        stored = partitions.stored_dtype(param)
        if stored in _CASTABLE and stored != dtype and id(param) not in kept:
            yield Change(name, f"cast from {stored} to {dtype}", functools.partial(partitions.cast, param, dtype))
