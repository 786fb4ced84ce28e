"""Makes `copy.deepcopy` give a working, partitioned model, and pickling a whole one that loads without the shim.

Symptom: a reference model with empty weights, or whose hooks run the original's engine.
Cause: a copy takes the placeholders and DeepSpeed's hooks as they are. All versions.
"""

import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from zero3_shim.compat.modules import HOOK_OPTIONS, HOOK_TABLES, PARAMETERS, added_by_deepspeed
from zero3_shim.interpose import is_wrapper
from zero3_shim.plans import Change, Target
from zero3_shim.runtime.model import ShimHook, sharded_model_of

PatchCopy = Callable[[nn.Module, nn.Module], None]  # takes the original and its copy
_OUTERMOST = "zero3_shim: the module that is being copied"


def plan(target: Target, patch_copy: PatchCopy) -> Iterator[Change]:
    if sharded_model_of(target.model) is None:
        return
    if modules := [module for module in target.model.modules() if "__getstate__" not in vars(module)]:
        action = "a deep copy is a working model, partitioned too"
        yield Change("", action, functools.partial(_install, modules, patch_copy))


def _install(modules: list[nn.Module], patch_copy: PatchCopy) -> None:
    # Not `__deepcopy__`: a wrapper that forwards attributes, as PEFT's does, would take that for its own.
    for module in modules:
        vars(module)["__getstate__"] = _GetState(_State, module, patch_copy)


class _GetState(functools.partial, ShimHook):  # type: ignore[type-arg]
    pass


class _State(dict[str, Any]):
    """Pickled as a plain dict. A deep copy of it also patches the new module."""

    def __init__(self, module: nn.Module, patch_copy: PatchCopy) -> None:
        super().__init__(_own_state(module))
        self._module, self._patch_copy = module, patch_copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (), None, None, iter(self.items())

    def __deepcopy__(self, memo: dict[Any, Any]) -> dict[str, Any]:
        is_outermost = memo.setdefault(_OUTERMOST, self._module) is self._module
        state = copy.deepcopy(dict(self), memo)
        if not is_outermost:
            return state
        del memo[_OUTERMOST]
        duplicate = memo[id(self._module)]
        duplicate.__setstate__(state)
        self._patch_copy(self._module, duplicate)
        return dict(vars(duplicate))


def _own_state(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, without what DeepSpeed and the shim added."""
    state = {}
    for name, value in getattr(type(module), "__getstate__", vars)(module).items():
        if name == PARAMETERS:
            state[name] = OrderedDict(value.items())
        elif name in HOOK_TABLES:
            state[name] = OrderedDict((key, hook) for key, hook in value.items() if not _is_added("", hook))
        elif is_wrapper(value):
            if value.zero3_shim_replaced is not None:
                state[name] = value.zero3_shim_replaced
        elif not _is_added(name, value):
            state[name] = value
    # Options go by hook id, which another process would give to another hook.
    kept_hooks = {key for table in HOOK_TABLES for key in state[table]}
    for name in HOOK_OPTIONS:
        state[name] = OrderedDict((key, option) for key, option in state[name].items() if key in kept_hooks)
    return state


def _is_added(name: str, value: Any) -> bool:
    return isinstance(value, ShimHook) or added_by_deepspeed(name, value)
