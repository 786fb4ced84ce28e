"""A user's own model, from a function named as `file.py:function` or `package.module:function`."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from torch import nn

from zero3_shim.rehearse.inputs import Inputs, find_inputs
from zero3_shim.rehearse.parity import Batch
from zero3_shim.rehearse.shrink import MAX_PARAMETERS
from zero3_shim.rehearse.subject import TASKS, CannotRehearse, class_names, first_line


class OwnModel:
    """The function returns a model, or a model and `make_batch(index, rank)`."""

    def __init__(self, name: str) -> None:
        source, _, function = name.rpartition(":")
        if not source or not function:
            raise CannotRehearse(f"--factory takes file.py:function or package.module:function, not {name!r}")
        if source.endswith(".py") and not os.path.isfile(source):
            raise CannotRehearse(f"--factory: there is no file {source}")
        folder, module = (Path(source).parent, Path(source).stem) if source.endswith(".py") else (Path(), source)
        sys.path.insert(0, str(folder.resolve()))
        try:
            self._factory = getattr(importlib.import_module(module), function)
        except (Exception, SystemExit) as error:
            raise CannotRehearse(f"cannot import {name}: {type(error).__name__}: {first_line(error)}") from error
        self.inputs: Inputs | None = None
        self._make_batch: Callable[[int, int], Batch] | None = None

    def build(self) -> nn.Module:
        made = self._factory()
        model, self._make_batch = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        if not isinstance(model, nn.Module):
            raise CannotRehearse(f"the factory returned a {type(made).__name__}, not a model or (model, make_batch)")
        return model

    def batch(self, index: int, rank: int) -> Batch:
        make_batch = self._make_batch or self.inputs.batch  # type: ignore[union-attr]
        return make_batch(index, rank)

    def inspect(self, task: str | None) -> tuple[int, Inputs | None]:
        """The number of parameters, and inputs for a factory that gives no batches."""
        model = self.build()
        count = sum(param.numel() for param in model.parameters())
        if count > MAX_PARAMETERS:
            limit = MAX_PARAMETERS // 10**6
            raise CannotRehearse(f"the factory's model has {count:,} parameters: build one under {limit} million")
        if self._make_batch:
            return count, None
        kinds = {kind.__name__ for module in model.modules() for kind in type(module).__mro__}
        tasks = [each for each in TASKS if any(name in kinds for name in class_names(each).values())]
        try:
            return count, find_inputs(model, task or [*tasks, "causal"][0])
        except Exception as error:
            hint = "return (model, make_batch) from the factory"
            raise CannotRehearse(f"found no inputs that the model accepts ({first_line(error)}): {hint}") from error
