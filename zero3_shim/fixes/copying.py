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

from zero3_shim.fixes.change import Change
from zero3_shim.runtime.attachments import Attachment, Method
from zero3_shim.runtime.model import runtime_of
from zero3_shim.upstream import stage3

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
_HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
_DEEPSPEEDS_FIELDS = {"_external_params", "_original_parameters", "applied_pre_backward_ref_cnt", "_z3_leaf"}
_COPYING = "zero3_shim: a module is being copied"

# Called with each original and its copy. `patching`, which this package must not import, patches the copy.
after_copy: list[Callable[[nn.Module, nn.Module], None]] = []


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    if runtime_of(model) is not None and (modules := [m for m in model.modules() if "__getstate__" not in vars(m)]):
        yield Change("", "a deep copy is a working model, partitioned too", functools.partial(_install, modules))


def _install(modules: list[nn.Module]) -> None:
    for module in modules:
        vars(module)["__getstate__"] = _Own(_own_state, module)
        if not hasattr(type(module), "__deepcopy__"):
            vars(module)["__deepcopy__"] = _Own(_deepcopy, module)


class _Own(functools.partial, Attachment):  # type: ignore[type-arg]
    pass


def _own_state(module: nn.Module) -> dict[str, Any]:
    """The module's attributes, without what DeepSpeed and the shim added."""
    state = {}
    for name, value in getattr(type(module), "__getstate__", vars)(module).items():
        if name == "_parameters":
            state[name] = OrderedDict(value.items())
        elif name in _HOOK_TABLES:
            state[name] = OrderedDict((key, hook) for key, hook in value.items() if not _is_added(hook))
        elif isinstance(value, Method) and value.replaced is not None:
            state[name] = value.replaced
        elif not (_is_added(value) or name in _DEEPSPEEDS_FIELDS or name.startswith("ds_")):
            state[name] = value
    for name in _HOOK_OPTIONS:  # by hook id, which another process would give to another hook
        state[name] = OrderedDict((k, v) for k, v in state[name].items() if any(k in state[t] for t in _HOOK_TABLES))
    return state


def _is_added(value: Any) -> bool:
    return isinstance(value, Attachment) or stage3.is_deepspeeds(value)


def _deepcopy(module: nn.Module, memo: dict[Any, Any]) -> nn.Module:
    outermost = memo.setdefault(_COPYING, module) is module
    duplicate = memo[id(module)] = object.__new__(type(module))
    duplicate.__setstate__(copy.deepcopy(_own_state(module), memo))
    if outermost:
        del memo[_COPYING]
        for callback in after_copy:
            callback(module, duplicate)
    return duplicate
