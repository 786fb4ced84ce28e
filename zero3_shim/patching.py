"""Plans the fixes that a model needs, applies them, and keeps the report."""

import contextlib
import difflib
import gc
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from zero3_shim.fixes import FIXES, START_FIXES, copying, gathering
from zero3_shim.fixes.change import Plan
from zero3_shim.reporting import Entry, Report
from zero3_shim.runtime.model import runtime_of
from zero3_shim.upstream import engines

Model = TypeVar("Model", bound=nn.Module)

logger = logging.getLogger("zero3_shim")


@dataclass
class _Record:
    skip: frozenset[str]
    entries: dict[Entry, None] = field(default_factory=dict)


# Kept beside the model, not on it: a model with nothing to fix stays exactly as it was.
_records: "weakref.WeakKeyDictionary[nn.Module, _Record]" = weakref.WeakKeyDictionary()


def patch(model: Model, skip: Iterable[str] = ()) -> Model:
    """Make `model` behave under ZeRO-3 as it does on one GPU. Changes it in place and returns it.

    Call it on every rank, before the Trainer or `deepspeed.initialize`. Fixes that need the engine are applied when it
    starts. `skip` names fixes to leave out, as `report` prints them.
    """
    _require_module(model, "patch")
    skipped = _fix_names(skip)
    first_call, engine = model not in _records, engines.running_engine(model)
    record = _records.setdefault(model, _Record(skipped))
    record.skip |= skipped
    engines.around_engine_start(_patch_again)
    engines.remember_autos()
    if engine is None:
        _apply(FIXES, model, None, record)
    else:
        _records.setdefault(engine.module, record)
        _apply(FIXES, engine.module, engine, record)
    if first_call and _rank() == 0:
        logger.warning("zero3_shim: patched %s: %s", type(model).__name__, report(model).summary())
    return model


def report(model: nn.Module) -> Report:
    """What `patch` changed or skipped in `model`, and why. Prints as a table."""
    _require_module(model, "report")
    records = _records_within(model)
    if not records:
        raise ValueError(f"this {type(model).__name__} has not been patched: call zero3_shim.patch(model) first")
    return Report(list({entry: None for record in records for entry in record.entries}))


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Hooks for thousands of modules would set off full collections, which take longer than the patching."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_garbage_collection()
def _apply(fixes: dict[str, Plan], model: nn.Module, context: Any, record: _Record) -> None:
    for name, plan in fixes.items():
        for change in list(plan(model, context)):
            if name not in record.skip:
                change.apply()
            record.entries[Entry(name, change.target, change.action, skipped=name in record.skip)] = None


@contextlib.contextmanager
def _patch_again(model: nn.Module, engine: Any, config: Any) -> Iterator[None]:
    """The engine may be given a wrapper of the patched model, such as PEFT's, with modules that `patch` never saw."""
    records = _records_within(model)
    if not records:
        yield
        return
    record = records[0]
    record.skip = record.skip.union(*(other.skip for other in records))
    gathering.stand_down(model)
    _apply({name: plan for name, plan in FIXES.items() if name != "gathering"}, model, None, record)
    _apply(START_FIXES, model, config, record)
    yield
    _apply(FIXES, model, engine, record)


def _patch_copy(original: nn.Module, duplicate: nn.Module) -> None:
    runtime = runtime_of(original)
    records = _records_within(original if runtime is None else runtime.model)
    record = _records[duplicate] = _Record(frozenset().union(*(other.skip for other in records)))
    _apply(FIXES, duplicate, None, record)


copying.after_copy.append(_patch_copy)


def _records_within(model: nn.Module) -> list[_Record]:
    return [_records[module] for module in model.modules() if module in _records]


def _require_module(model: object, function: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"zero3_shim.{function} takes the model, a torch.nn.Module, not {type(model).__name__}")


def _fix_names(skip: Iterable[str]) -> frozenset[str]:
    if not isinstance(skip, Iterable):
        raise TypeError(f"skip takes names of fixes, such as ['placement'], not {skip!r}")
    names = [skip] if isinstance(skip, str) else list(skip)
    for name in names:
        if name not in (known := list(FIXES | START_FIXES)):
            guess = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(str(name), known, 1))
            raise ValueError(f"skip names {name!r}, which is not a fix.{guess} The fixes are: {', '.join(known)}")
    return frozenset(names)


def _rank() -> int:
    return torch.distributed.get_rank() if torch.distributed.is_initialized() else int(os.environ.get("RANK", 0))
