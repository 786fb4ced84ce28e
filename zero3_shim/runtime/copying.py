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
from zero3_shim.runtime.model import PreForward, post_forward, sharded_model_of

PatchCopy = Callable[[nn.Module, nn.Module], None]  # takes the original and its copy
_OUTERMOST = "zero3_shim: the module that is being copied"


def plan(target: Target, patch_copy: PatchCopy) -> Iterator[Change]:
    if sharded_model_of(target.model) is None:
        return
    if modules := [module for module in target.model.modules() if "__getstate__" not in vars(module)]:
        action = "a deep copy is a working model, partitioned too"
        yield Change("", action, functools.partial(_install, modules, patch_copy))


def _install(modules: list[nn.Module], patch_copy: PatchCopy) -> None:
    for module in modules:
        vars(module)["__getstate__"] = _CopyMethod(_own_state, module)
        if not hasattr(type(module), "__deepcopy__"):
            vars(module)["__deepcopy__"] = _CopyMethod(_deepcopy, patch_copy, module)


class _CopyMethod(functools.partial):  # type: ignore[type-arg]
    pass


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
    return isinstance(value, (_CopyMethod, PreForward)) or value is post_forward or added_by_deepspeed(name, value)


def _deepcopy(patch_copy: PatchCopy, module: nn.Module, memo: dict[Any, Any]) -> nn.Module:
    outermost = memo.setdefault(_OUTERMOST, module) is module
    duplicate = memo[id(module)] = object.__new__(type(module))
    duplicate.__setstate__(copy.deepcopy(_own_state(module), memo))
    if outermost:
        del memo[_OUTERMOST]
        patch_copy(module, duplicate)
    return duplicate
