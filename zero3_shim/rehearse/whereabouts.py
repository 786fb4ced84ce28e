"""Keeps in a file which module of the model a rank is in, since a rank that hangs or aborts cannot say."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

_WIDTH = 400


class Whereabouts:
    def __init__(self, file: Path) -> None:
        self._descriptor = os.open(file, os.O_WRONLY | os.O_CREAT)
        self._names: dict[int, str] = {}
        nn.modules.module.register_module_forward_pre_hook(self._entering)
        nn.modules.module.register_module_forward_hook(self._leaving)

    def follow(self, model: Any) -> Any:
        self._names = {id(module): name for name, module in model.named_modules()}
        return model

    @contextlib.contextmanager
    def noted_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
            values = [frame.f_locals.get(name) for frame in frames for name in ("self", "module")]
            # While the model is being built, its modules have no names yet.
            inside = [v for v in values if isinstance(v, nn.Module) and (not self._names or id(v) in self._names)]
            self._note(inside[-1] if inside else None)
            raise

    def _entering(self, module: nn.Module, args: Any) -> None:
        if id(module) in self._names:
            self._note(module)

    def _leaving(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._names.get(id(module)) == "":
            self._note(None)

    def _note(self, module: nn.Module | None) -> None:
        name, kind = self._names.get(id(module)), type(module).__name__
        place = "" if module is None else f"{name} ({kind})" if name else kind
        os.pwrite(self._descriptor, place.ljust(_WIDTH).encode(), 0)
