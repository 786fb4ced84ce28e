"""Finds and moves the tensors of modules and of their arguments."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import honor_type
from torch import nn

from zero3_shim.compat.dispatch import device_hook
from zero3_shim.compat.modules import convert_own_tensors, own_buffers, own_children, own_parameters
from zero3_shim.device_map.cache import is_cache
from zero3_shim.device_map.quantised import bring_quantisation_state, is_quantised

CPU, META = torch.device("cpu"), torch.device("meta")


def as_device(place: Any) -> torch.device:
    """A device as a map spells it (0, "cuda", "cuda:0"), made comparable with a tensor's."""
    device = place if isinstance(place, torch.device) else torch.device(place)
    return device if device.index is not None or device == CPU else torch.empty(0, device=device).device


def modules_of(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, breadth first and several times faster: this runs at every forward."""
    modules, seen = [model], {id(model)}
    for module in modules:
        for child in own_children(module).values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


def weights_of(module: nn.Module) -> Iterator[torch.Tensor]:
    """As `module.parameters()`, but quick to yield the first."""
    for weight in own_parameters(module).values():
        if weight is not None:
            yield weight
    for child in own_children(module).values():
        if child is not None:
            yield from weights_of(child)


def own_tensors(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in (*own_parameters(module).values(), *own_buffers(module).values()) if each is not None]


def size_of(tensors: Collection[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def working_device(module: nn.Module, expected: torch.device) -> torch.device:
    """Where `module` must run: on `expected`, unless all of its weights have left it."""
    weight = own_parameters(module).get("weight")
    if weight is not None and weight.device == expected:  # most calls, of which there is one per module per forward
        return expected
    first = None
    for device in _weight_devices(module, own_suffice=True):
        if device in (expected, META):
            return expected
        first = first or device
    if first:
        return first
    devices = [buffer.device for buffer in module.buffers() if not buffer.is_meta]
    return devices[0] if devices and expected not in devices else expected


def _weight_devices(module: nn.Module, own_suffice: bool) -> Iterator[torch.device]:
    """An offloaded weight counts as being where it is loaded, even while it is trained on the CPU."""
    if own := [weight.device for weight in own_parameters(module).values() if weight is not None]:
        hook = device_hook(module)
        yield from [as_device(hook.execution_device)] if getattr(hook, "offload", False) else own
    if not (own and own_suffice):
        for child in own_children(module).values():
            if child is not None:
                yield from _weight_devices(child, own_suffice=False)


def move_own_tensors(name: str, module: nn.Module, device: torch.device) -> None:
    """Move what `module` itself holds, in place, so that an optimizer keeps its parameters. Offloaded weights stay."""
    try:
        convert_own_tensors(module, lambda tensor: tensor if tensor.is_meta else tensor.to(device))
        bring_quantisation_state(module, device)
    except (RuntimeError, ValueError, TypeError) as error:
        if not is_quantised(module):
            raise
        raise RuntimeError(
            f"zero3_shim: {name} is a quantised {type(module).__name__}, which cannot move to {device} ({error}). "
            f"Load the model with a device_map that puts the whole of its block on {device}."
        ) from error


def move_cpu_buffers(module: nn.Module, device: torch.device) -> None:
    for name, buffer in own_buffers(module).items():
        if buffer is not None and buffer.is_cpu:
            own_buffers(module)[name] = buffer.to(device)


def first_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    for item in value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ():
        if (tensor := first_tensor(item)) is not None:
            return tensor
    return None


def send(value: Any, device: torch.device, skip: Collection[str] = ()) -> Any:
    """As accelerate's `send_to_device`, except that caches stay, and a container with nothing to move is not copied.

    Layers share some containers and write to them.
    """
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.to(device)
    if value is None or is_cache(value):
        return value
    if hasattr(value, "to"):
        return value.to(device)
    if isinstance(value, tuple | list):
        items = [send(item, device, skip) for item in value]
        return value if _same(items, value) else honor_type(value, iter(items))
    if isinstance(value, Mapping):
        sent = {key: item if key in skip else send(item, device, skip) for key, item in value.items()}
        return value if _same(sent.values(), value.values()) else type(value)(sent)  # type: ignore[call-arg]
    return value


def _same(new: Collection[Any], old: Collection[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
