"""What the shim puts on a module. All of it is left behind when the module is copied or pickled."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


class Attachment:
    pass


class Method(Attachment):
    """Routes one instance's method through `around(module, stock, ...)`, and keeps its signature."""

    def __init__(self, module: nn.Module, name: str, around: Callable[..., Any]) -> None:
        self.__self__, self.replaced = module, vars(module).get(name)
        self._around, self._stock = around, getattr(module, name)
        functools.update_wrapper(self, self._stock, updated=())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self.__self__, self._stock, *args, **kwargs)


def has_stock_method(module: nn.Module, name: str) -> bool:
    return hasattr(type(module), name) and not isinstance(vars(module).get(name), Method)


def set_method(module: nn.Module, name: str, around: Callable[..., Any]) -> None:
    vars(module)[name] = Method(module, name, around)
