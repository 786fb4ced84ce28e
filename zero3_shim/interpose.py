"""The one way to wrap or replace anything that is not ours, with undo."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from zero3_shim.compat.sites import Site

# Called as `around(stock, *args, **kwargs)`, where `stock(*args, **kwargs)` is the call that would have been made.
Around = Callable[..., Any]


class Registry:
    """Changes that end together: those to the process, to one engine, or for one load."""

    def __init__(self) -> None:
        self.sites: dict[Site, None] = {}
        self._undo = contextlib.ExitStack()

    def wrap(self, owner: Any, site: Site, around: Around) -> None:
        """Route calls to the site's attribute of `owner`, a module, class or instance, through `around`."""
        current = [around]
        # If other code wraps the wrapper, it cannot be taken out again, so it is made to pass calls on.
        self._undo.callback(current.append, lambda stock, /, *args, **kwargs: stock(*args, **kwargs))
        self.replace(owner, site, _wrapper(owner, site.attribute, current))

    def wrap_once(self, owner: Any, site: Site, around: Around) -> None:
        if site not in self.sites:
            self.wrap(owner, site, around)

    def replace(self, owner: Any, site: Site, value: Any) -> None:
        name = site.attribute
        had_own, before = name in vars(owner), vars(owner).get(name)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return
            if had_own:
                setattr(owner, name, before)
            else:
                delattr(owner, name)

        setattr(owner, name, value)
        self.add(site, restore)

    def add(self, site: Site, undo: Callable[[], object]) -> None:
        """Record a change that was made through its library's own interface, such as a hook."""
        self.sites[site] = None
        self._undo.callback(undo)

    def close(self) -> None:
        """Undo every change, the latest first. The registry can then be used again."""
        self._undo.close()
        self.sites.clear()


def wrap_method(instance: Any, name: str, around: Around) -> None:
    """For a method of the patched model itself, which lasts as long as the model."""
    vars(instance)[name] = _wrapper(instance, name, [around])


def is_wrapper(value: Any) -> bool:
    """The mark is the function itself, because `functools.wraps` copies marks to other wrappers."""
    function = getattr(value, "__func__", value)
    return inspect.isfunction(function) and getattr(function, "zero3_shim_wrapper", None) is function


def _wrapper(owner: Any, name: str, arounds: list[Around]) -> Any:
    """Of the same kind as what it wraps: a bound method stays one, with `__func__`, `__self__` and its signature."""
    stock = getattr(owner, name)
    is_bound = inspect.ismethod(stock) and stock.__self__ is owner
    function = stock.__func__ if is_bound else stock

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if is_bound:
            return arounds[-1](MethodType(function, args[0]), *args[1:], **kwargs)
        return arounds[-1](function, *args, **kwargs)

    vars(wrapper).update(zero3_shim_wrapper=wrapper, zero3_shim_replaced=vars(owner).get(name))
    if not is_bound:
        return wrapper
    return classmethod(wrapper) if isinstance(owner, type) else MethodType(wrapper, owner)
