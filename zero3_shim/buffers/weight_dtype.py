"""Casts weights that were added after loading to the training type.

Symptom: "mat1 and mat2 must have the same dtype" in a new head, or in LoRA's fp32 adapters, in a bf16 or fp16 run.
Cause: the engine casts nothing once any weight is partitioned. All versions that do not cast the whole model.
"""

import functools
from collections.abc import Iterator

import torch

from zero3_shim.compat import engines, partitions
from zero3_shim.compat.modules import partitioned_parameters
from zero3_shim.plans import Change, Target

_CASTABLE = (torch.float, torch.half, torch.bfloat16)


def plan(target: Target) -> Iterator[Change]:
    model, config = target.model, target.config
    dtype = engines.training_dtype(config)
    if dtype == torch.float or not partitioned_parameters(model):
        return
    kept = engines.kept_in_fp32(model, config)
    for name, param in model.named_parameters():
        stored = partitions.stored_dtype(param)
        if stored in _CASTABLE and stored != dtype and id(param) not in kept:
            yield Change(name, f"cast from {stored} to {dtype}", functools.partial(partitions.cast, param, dtype))
