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
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.runtime import traffic
from zero3_shim.runtime.attachments import has_stock_method, set_method
from zero3_shim.runtime.deferred import Deferred
from zero3_shim.runtime.lockstep import END_OF_SAVE, SAVE
from zero3_shim.runtime.model import runtime_of
from zero3_shim.upstream import engines

_STAGING = ".unfinished-save-"
_WEIGHT_FILE = re.compile(
    r"(?:pytorch_)?((?:adapter_)?model)(.*?)(?:-\d{5}-of-\d{5})?\.(?:safetensors|bin)(?:\.index(.*)\.json)?"
)
_saving = False
_saved_by_trainer: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def plan_start(model: nn.Module, config: Any) -> Iterator[Change]:
    if engines.gather_on_save_setting(engines.as_written(config)) is None:
        action = "the config does not say whether to gather weights for saving, so they are gathered"
        yield Change("", action, functools.partial(engines.enable_gather_on_save, config))


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    # Importing the Trainer takes seconds, and a script that uses it has done so before its engine starts.
    if "transformers.trainer" in sys.modules and runtime_of(model) is not None and model not in _saved_by_trainer:
        yield Change("", "trainer.save_model() writes whole weights", functools.partial(_take_from_trainer, model))
    for name, module in model.named_modules():
        if has_stock_method(module, "save_pretrained") and runtime_of(module) is not None:
            install = functools.partial(set_method, module, "save_pretrained", _save_pretrained)
            yield Change(name, "save_pretrained() writes whole weights", install)


def _take_from_trainer(model: nn.Module) -> None:
    _saved_by_trainer.add(model)
    _reroute_trainer()


def _save_pretrained(module: nn.Module, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    runtime = runtime_of(module)
    bound = inspect.signature(stock).bind(*args, **kwargs)
    if runtime is None or "save_directory" not in bound.arguments:
        return stock(*args, **kwargs)
    # PEFT takes the state dict among its extra keywords.
    options = (
        bound.arguments if "state_dict" in bound.signature.parameters else bound.arguments.setdefault("kwargs", {})
    )
    folder, state = Path(bound.arguments["save_directory"]).absolute(), options.get("state_dict")
    is_main = bound.arguments.get("is_main_process", True)

    def write() -> Any:
        tensors = module.state_dict() if state is None else state
        options["state_dict"] = {name: t.for_saving() if isinstance(t, Deferred) else t for name, t in tensors.items()}
        with _staged(folder) as bound.arguments["save_directory"]:
            return stock(*bound.args, **bound.kwargs)

    if state is not None and not any(isinstance(tensor, Deferred) for tensor in state.values()):
        return write() if is_main and (state or dist.get_rank() == 0) else None
    if state is None and runtime.consolidated and not is_main:
        return None  # the main rank was handed the gathered weights, and needs no help
    with _others_serving():
        candidates = traffic.lockstep().meet(
            SAVE, "", [str(folder), dist.get_rank()] if is_main else None, patient=False
        )
        writer = min((rank for path, rank in filter(None, candidates) if path == str(folder)), default=None)
        return write() if writer == dist.get_rank() else None


@contextlib.contextmanager
def _others_serving() -> Iterator[None]:
    """No rank goes on before the files are complete."""
    global _saving
    nested, _saving = _saving, True
    try:
        yield
    finally:
        _saving = nested
        if not nested and traffic.lockstep().usable:
            traffic.lockstep().meet(END_OF_SAVE, patient=False)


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


@functools.cache
def _reroute_trainer() -> None:
    from transformers import Trainer

    stock = Trainer.save_model

    @functools.wraps(stock)
    def save_model(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        """Its one-GPU branch does the right thing here; its DeepSpeed branch holds the whole model on the host."""
        runtime = runtime_of(trainer.model)
        patched = trainer.model in _saved_by_trainer
        if runtime is None or not patched or engines.gather_on_save_setting(runtime.config) is False:
            return stock(trainer, *args, **kwargs)
        enabled, trainer.is_deepspeed_enabled = trainer.is_deepspeed_enabled, False
        try:
            with _others_serving():
                return stock(trainer, *args, **kwargs)
        finally:
            trainer.is_deepspeed_enabled = enabled

    Trainer.save_model = save_model
