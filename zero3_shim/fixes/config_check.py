"""Stops a run whose live config would crash at its first step, or train wrongly, on the installed DeepSpeed.

Symptom: for one, a device mismatch in `unscale_and_clip_grads` under optimizer offload on 0.14.1 and 0.14.2.
The faults and their messages are the validator's.
"""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.lint import check_live
from zero3_shim.upstream import engines


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    """Once TrainingArguments exist, there is no need to wait for the engine."""
    return _refusals(engines.announced_config() if engine is None else None)


def plan_start(model: nn.Module, config: Any) -> Iterator[Change]:
    return _refusals(engines.as_written(config))


def _refusals(config: Mapping[str, Any] | None) -> Iterator[Change]:
    for finding in check_live(config) if config else ():
        message = f"zero3_shim: {finding.code} {finding.path}: {finding.message} {finding.fix}"
        yield Change("", f"stop the run: {finding.message}", functools.partial(_refuse, message))


def _refuse(message: str) -> None:
    raise ValueError(message)
