"""Calls back around the start of every ZeRO-3 engine, whichever front end makes it."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import nn


@functools.cache
def around_engine_start(context: Callable[[nn.Module, Any], AbstractContextManager[None]]) -> None:
    """Run each ZeRO-3 engine's constructor inside `context(model, engine)`."""
    from deepspeed.runtime.engine import DeepSpeedEngine

    construct = DeepSpeedEngine.__init__

    @functools.wraps(construct)
    def __init__(engine: Any, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(construct).bind(engine, *args, **kwargs).arguments
        if not getattr(given.get("config_class"), "zero_optimization_stage", 0) == 3:
            return construct(engine, *args, **kwargs)
        with context(given["model"], engine):
            construct(engine, *args, **kwargs)

    DeepSpeedEngine.__init__ = __init__
