"""Makes `save_pretrained` and `trainer.save_model` write whole weights, piece by piece, without risk to an older save.

Symptom: a saved model or adapter whose tensors are empty; or only a DeepSpeed checkpoint where a model was asked for.
Cause: they write the placeholders, and the Trainer gathers only if the config says so. All versions.
"""

import contextlib
import functools
import inspect
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from zero3_shim.compat import engines, sites
from zero3_shim.compat.tensors import tree_map_only
from zero3_shim.plans import Change, Moment, Target
from zero3_shim.runtime import collectives
from zero3_shim.runtime.context import context
from zero3_shim.runtime.lazy import LazyTensor
from zero3_shim.runtime.model import plan_method, sharded_model_of
from zero3_shim.runtime.sync.protocol import Level

_STAGING = ".unfinished-save-"
_WEIGHT_FILE = re.compile(
    r"(?:pytorch_)?((?:adapter_)?model)(.*?)(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)(?:\.index(.*)\.json)?"
)


def plan(target: Target) -> Iterator[Change]:
    if target.moment is Moment.ENGINE_STARTING:
        if engines.gather_on_save_setting(engines.as_written(target.config)) is None:
            action = "the config does not say whether to gather weights for saving, so they are gathered"
            zero = target.config.zero_config
            yield Change("", action, functools.partial(setattr, zero, "gather_16bit_weights_on_model_save", True))
        return
    # Importing the Trainer takes seconds, and a program that uses it has done so before its engine starts.
    model = target.model
    if "transformers.trainer" in sys.modules and sharded_model_of(model) and model not in context.saved_by_trainer:
        yield Change("", "trainer.save_model() writes whole weights", functools.partial(_take_from_trainer, model))
    yield from plan_method(model, "save_pretrained", _save_pretrained, "save_pretrained() writes whole weights")


def _take_from_trainer(model: nn.Module) -> None:
    context.saved_by_trainer.add(model)
    context.wraps.wrap_once(sys.modules["transformers.trainer"].Trainer, sites.SAVE_MODEL, _save_model)


def _save_model(stock: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """The Trainer's one-GPU branch is right here; its DeepSpeed branch holds the whole model on the host."""
    model = sharded_model_of(trainer.model) if trainer.model in context.saved_by_trainer else None
    if model is None or engines.gather_on_save_setting(model.config) is False:
        return stock(trainer, *args, **kwargs)
    enabled, trainer.is_deepspeed_enabled = trainer.is_deepspeed_enabled, False
    try:
        with _others_serving():
            return stock(trainer, *args, **kwargs)
    finally:
        trainer.is_deepspeed_enabled = enabled


def _save_pretrained(module: nn.Module, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    model = sharded_model_of(module)
    bound = inspect.signature(stock).bind(*args, **kwargs)
    if model is None or "save_directory" not in bound.arguments:
        return stock(*args, **kwargs)
    options = bound.arguments
    if "state_dict" not in bound.signature.parameters:  # PEFT takes it among its extra keywords
        options = options.setdefault("kwargs", {})
    folder, state = Path(bound.arguments["save_directory"]).absolute(), options.get("state_dict")
    is_main = bound.arguments.get("is_main_process", True)

    def write() -> Any:
        tensors = module.state_dict() if state is None else state
        options["state_dict"] = tree_map_only(LazyTensor, LazyTensor.for_saving, dict(tensors))
        with _staged(folder) as bound.arguments["save_directory"]:
            return stock(*bound.args, **bound.kwargs)

    if state is not None and not any(isinstance(tensor, LazyTensor) for tensor in state.values()):
        return write() if is_main and (state or dist.get_rank() == 0) else None
    if state is None and model.link is not None and model.link.consolidated and not is_main:
        return None  # the main rank was handed the gathered weights, and needs no help
    with _others_serving():
        offer = [str(folder), dist.get_rank()] if is_main else None
        offers = collectives.coordinator().meet(Level.SAVE, "", offer, timed=True)
        writer = min((rank for path, rank in filter(None, offers) if path == str(folder)), default=None)
        return write() if writer == dist.get_rank() else None


@contextlib.contextmanager
def _others_serving() -> Iterator[None]:
    """No rank goes on before the files are complete."""
    nested, context.saving = context.saving, True
    try:
        yield
    finally:
        context.saving = nested
        if not nested and collectives.coordinator().usable:
            collectives.coordinator().meet(Level.END_OF_SAVE, timed=True)


@contextlib.contextmanager
def _staged(folder: Path) -> Iterator[str]:
    """A folder to write to, whose files replace those of `folder` only once all are written."""
    folder.mkdir(parents=True, exist_ok=True)
    prefix = f"{_STAGING}{dist.get_rank()}-"
    for leftover in folder.glob(f"{prefix}*"):
        shutil.rmtree(leftover, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=folder) as parent:
        staging = Path(parent, folder.name)  # the name is the default repository for `push_to_hub`
        staging.mkdir()
        if (folder / "README.md").exists():  # PEFT updates the model card that it finds
            shutil.copy(folder / "README.md", staging)
        yield str(staging)
        written = [path.relative_to(staging) for path in staging.rglob("*") if path.is_file()]
        for path in sorted(written, key=lambda path: ".index" in path.name):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            os.replace(staging / path, folder / path)
    # An older single file would be loaded in preference to new shards.
    replaced = {_weights_name(path) for path in written if path.parent == Path()} - {None}
    for old in folder.iterdir():
        if Path(old.name) not in written and _weights_name(old) in replaced:
            old.unlink(missing_ok=True)


def _weights_name(path: Path) -> tuple[str, ...] | None:
    """What the files of one model, variant and format have in common."""
    match = _WEIGHT_FILE.fullmatch(path.name)
    if match is None or not re.fullmatch(r"(\..+)?", match[2]):
        return None
    return match[1], match[2] or match[3] or "", "bin" if ".bin" in path.name else "safetensors"
