"""Profiler ranges and the debug log."""

import contextlib
import logging
from typing import Any

import torch

from zero3_shim.compat.tensors import is_profiling

logger = logging.getLogger("zero3_shim.runtime")


def profiled(name: str) -> Any:
    """A range costs microseconds even with no profiler running, and a step may have thousands."""
    return torch.profiler.record_function(f"zero3_shim::{name}") if is_profiling() else contextlib.nullcontext()
