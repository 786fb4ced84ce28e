"""Puts a model's non-parameter tensors on the device that it computes on.

Symptom: "Expected all tensors to be on the same device", often in a rotary embedding's `cos[position_ids]`.
Cause: the engine never moves a model built under `zero.Init`, which redirects only a few tensor constructors; and
`Module.to` skips plain attributes and containers. All DeepSpeed versions; 0.9 does not even redirect `torch.arange`.
"""

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zero3_shim.buffers.roaming import LARGE, Roaming, adopt
from zero3_shim.compat import modules, partitions, sites
from zero3_shim.compat.modules import own_buffers
from zero3_shim.plans import Change, Moment, Target
from zero3_shim.runtime.context import context

_MODULE_FIELDS = frozenset(vars(nn.Module())) | modules.DEEPSPEEDS_FIELDS
_LIBRARIES = ("torch", "transformers", "peft", "builtins")


def plan(target: Target) -> Iterator[Change]:
    accelerator = partitions.compute_device()
    device = accelerator if accelerator.type != "cpu" and modules.partitioned_parameters(target.model) else None
    if target.moment is Moment.PATCH and _ranks() > 1 and not modules.partitioned_parameters(target.model):
        return  # it may be for DDP, which would overwrite each rank's attributes with rank 0's once they are buffers
    placer = _Placer(device)
    named = dict(target.model.named_modules())
    for prefix, module in named.items():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        for name, action, apply in _plan_module(module, placer):
            yield Change(f"{prefix}.{name}".lstrip("."), action, apply)
    if device is not None and any(module not in context.devices for module in named.values()):
        action = f"tensors that modules store later, such as a rebuilt cache, follow them to {device}"
        yield Change("", action, functools.partial(_watch, list(named.values()), device))


def _ranks() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _plan_module(module: nn.Module, placer: "_Placer") -> Iterator[tuple[str, str, Callable[[], object]]]:
    device = placer.device
    for name, buffer in own_buffers(module).items():
        if buffer is not None and placer.should_move(name, buffer, is_buffer=True):
            yield name, f"moved from the CPU to {device}", functools.partial(placer.move_buffer, module, name)
    for name in [name for name in vars(module) if name not in _MODULE_FIELDS]:
        if _is_state(name, vars(module)[name]):
            action = "registered as a non-persistent buffer, so that it moves with the model"
            yield name, action, functools.partial(placer.register, module, name)
        elif device is not None and isinstance(vars(module)[name], (list, tuple, dict)):
            is_cache = _is_private_cache(module, name)
            if is_cache or any(placer.should_move(name, tensor) for tensor in _tensors_in(vars(module)[name])):
                action = f"tensors in it are kept on {device}"
                yield name, action, functools.partial(placer.place_container, module, name, is_cache)


class _Placer:
    """Moves each tensor once, however many modules share it."""

    def __init__(self, device: torch.device | None) -> None:
        self.device = device
        self._moved: dict[int, tuple[Tensor, Tensor]] = {}

    def should_move(self, name: str, tensor: Tensor, is_buffer: bool = False) -> bool:
        if self.device is None or not tensor.is_cpu or _is_rng_state(name, tensor):
            return False
        if isinstance(tensor, Roaming):
            return not _may_belong_on_cpu(name, tensor)
        return is_buffer or _is_state(name, tensor)

    def move_buffer(self, module: nn.Module, name: str) -> None:
        buffer: Any = own_buffers(module)[name]
        own_buffers(module)[name] = self.place(name, buffer, roams=isinstance(buffer, Roaming))

    def register(self, module: nn.Module, name: str) -> None:
        _intercept_stores()
        own_buffers(module)[name] = self.place(name, vars(module).pop(name))
        modules.non_persistent_names(module).add(name)

    def place_container(self, module: nn.Module, name: str, is_cache: bool) -> None:
        placed = self._place_within(name, vars(module)[name])
        vars(module)[name] = _CACHES[type(placed)](placed) if is_cache else placed

    def _place_within(self, name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.place(name, value) if self.should_move(name, value) else value
        if not any(True for _ in _tensors_in(value)):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", type(value))([self._place_within(name, item) for item in value])
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            value[key] = self._place_within(f"{name}.{key}", value[key])
        return value

    def place(self, name: str, tensor: Tensor, roams: bool = True) -> Tensor:
        if id(tensor) not in self._moved:
            stays = self.device is None or not tensor.is_cpu or (roams and _may_belong_on_cpu(name, tensor))
            placed = tensor.as_subclass(Tensor).to(None if stays else self.device).detach()
            kind = type(tensor) if isinstance(tensor, Roaming) else Roaming
            self._moved[id(tensor)] = tensor, adopt(placed, kind) if roams else placed
        return self._moved[id(tensor)][1]


def _is_state(name: str, value: Any) -> bool:
    """Parameters, and activations that a module happens to hold, are not state."""
    is_plain = type(value) is Tensor or isinstance(value, Roaming)
    return is_plain and not value.requires_grad and not value.is_meta and not _is_rng_state(name, value)


def _is_rng_state(name: str, tensor: Tensor) -> bool:
    if tensor.dtype != torch.uint8 or tensor.dim() != 1:
        return False
    return "rng" in name.lower() or len(tensor) == len(torch.get_rng_state())


def _may_belong_on_cpu(name: str, tensor: Tensor) -> bool:
    """Such a tensor moves only if it is ever combined with one on the device."""
    named_so = not {"cpu", "host"}.isdisjoint(name.lower().replace(".", "_").split("_"))
    return named_so or tensor.numel() * tensor.element_size() > LARGE or tensor.is_pinned()


def _tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item, depth - 1)


def _is_private_cache(module: nn.Module, name: str) -> bool:
    """A list or dict that the model's own code may fill later, and that nothing else refers to."""
    kind: Any = type(module)
    if type(vars(module)[name]) not in _CACHES or name not in _names_used_after_construction(kind):
        return False
    unshared = sys.getrefcount(vars(module)[name]) == 2
    items = vars(module)[name].values() if isinstance(vars(module)[name], dict) else vars(module)[name]
    return unshared and all(item is None or any(True for _ in _tensors_in(item)) for item in items)


@functools.cache
def _names_used_after_construction(kind: type) -> frozenset[str]:
    own = [base for base in kind.__mro__ if base.__module__.split(".")[0] not in _LIBRARIES]
    methods = [getattr(f, "__wrapped__", f) for base in own for name, f in vars(base).items() if name != "__init__"]
    return frozenset(name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names)


def _let_roam(value: Any) -> Any:
    for tensor in _tensors_in(value):
        if type(tensor) is Tensor and tensor.is_cpu and _is_state("", tensor):
            adopt(tensor)
        elif isinstance(tensor, Roaming):
            vars(tensor).pop("origins", None)  # it is now stored in its own right
    return value


class _DictCache(dict[Any, Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _let_roam(value))

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(key, _let_roam(default))


class _ListCache(list[Any]):
    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, _let_roam(value))

    def append(self, value: Any) -> None:
        super().append(_let_roam(value))


_CACHES: dict[type, type] = {dict: _DictCache, list: _ListCache}


def _watch(watched: list[nn.Module], device: torch.device) -> None:
    _intercept_stores()
    context.devices.update(dict.fromkeys(watched, device))


def _intercept_stores() -> None:
    """torch has a hook for buffers but none for attributes, and a subclass per module would change the model's type."""
    if sites.SET_ATTRIBUTE not in context.wraps.sites:
        context.wraps.wrap(nn.Module, sites.SET_ATTRIBUTE, _set_attribute)
        hook = nn.modules.module.register_module_buffer_registration_hook(_place_new_buffer)  # type: ignore[arg-type]
        context.wraps.add(sites.NEW_BUFFER, hook.remove)


def _set_attribute(stock: Callable[..., None], module: nn.Module, name: str, value: Any) -> None:
    buffers = vars(module).get(modules.BUFFERS, {})  # TorchScript's is no dict
    if name in buffers and isinstance(buffers[name], Roaming) and not isinstance(value, Tensor):
        del buffers[name]  # it was a plain attribute, and may hold anything
    if isinstance(value, (Tensor, list, tuple, dict)) and module in context.devices:
        _let_roam(value)
    stock(module, name, value)


def _place_new_buffer(module: nn.Module, name: str, buffer: Tensor | None) -> Tensor | None:
    if buffer is None or not _is_state(name, buffer):
        return None
    roams = name in own_buffers(module) and isinstance(own_buffers(module)[name], Roaming)
    if not roams and (module not in context.devices or not buffer.is_cpu):
        return None
    return _Placer(context.devices.get(module)).place(name, buffer, roams)
