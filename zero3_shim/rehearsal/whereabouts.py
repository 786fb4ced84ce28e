"""Notes which module of the model a rank was in when it raised or hung."""

import contextlib
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType

from torch import nn


class Whereabouts:
    def __init__(self, file: Path) -> None:
        self._file = file
        self._names: dict[int, str] = {}
        threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()

    def follow(self, model: nn.Module) -> nn.Module:
        self._names = {id(module): name for name, module in model.named_modules()}
        return model

    @contextlib.contextmanager
    def noted_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._note(reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)]))
            raise

    def _watch(self, thread: int) -> None:
        """A hung rank runs no more Python, so another thread looks at its stack."""
        last = None
        while True:
            time.sleep(0.5)
            frame = sys._current_frames()[thread]
            if last == (last := (id(frame), frame.f_lasti)):
                with contextlib.suppress(OSError):
                    self._note(each for each, _ in traceback.walk_stack(frame))
            del frame

    def _note(self, innermost_first: Iterable[FrameType]) -> None:
        values = (frame.f_locals.get(name) for frame in innermost_first for name in ("module", "self"))
        modules = [value for value in values if isinstance(value, nn.Module)]
        # While the model is being built, its modules have no names yet.
        known = [module for module in modules if self._names.get(id(module))] if self._names else modules
        name, kind = (self._names.get(id(known[0])), type(known[0]).__name__) if known else ("", "")
        self._file.write_text(f"{name} ({kind})" if name else kind)
