"""Ends "Expected all tensors to be on the same device" in models that a device_map has placed.

accelerate decides once, at dispatch, where each module's inputs go. That is wrong for a block that the map cuts, a
module moved or swapped in later, a cache, and (up to transformers 4.44 at least) a mask whose embedding is not on the
first device. A model on one device gets no hooks at all. See docs/device-map.md.
"""

import dataclasses
import functools
from collections.abc import Iterator

import torch
from torch import nn

from zero3_shim.compat.dispatch import device_hook, device_map, is_transformers_model
from zero3_shim.compat.modules import own_buffers, own_children
from zero3_shim.device_map.entry import Entry, is_placed_elsewhere, plan_layout, weight_devices
from zero3_shim.device_map.tensors import modules_of, move_cpu_buffers
from zero3_shim.plans import Change, Target


def plan(target: Target) -> Iterator[Change]:
    for prefix, placed in _placed_models("", target.model):
        for change in _plan_model(placed):
            yield dataclasses.replace(change, target=f"{prefix}.{change.target}".strip("."))


def _placed_models(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost models of transformers or accelerate. Other code may move its own tensors, and is left to."""
    if is_transformers_model(module) or device_map(module) or device_hook(module):
        yield name, module
    elif own_children(module):
        for key, child in module.named_children():
            yield from _placed_models(f"{name}.{key}", child)


def _plan_model(model: nn.Module) -> Iterator[Change]:
    modules = modules_of(model)
    devices, hooked = weight_devices(modules), any(map(device_hook, modules))
    on_accelerator = any(device.type not in ("cpu", "meta") for device in devices)
    # A quantised model on the CPU is there to be moved a layer at a time.
    placed = on_accelerator or hooked or getattr(model, "is_quantized", False)
    if not placed or is_placed_elsewhere(modules):
        return
    yield from plan_layout(model, modules)
    if on_accelerator and len(devices) == 1 and not hooked:
        yield from _plan_buffers(model, modules, *devices)
    entries = [module for module in modules if module is model or is_transformers_model(module)]
    if missing := [module for module in entries if Entry.of(module) is None]:
        action = "inputs on another device are brought to it, and later moves and swaps are followed"
        yield Change("", action, functools.partial(_install_entries, model, missing))


def _plan_buffers(model: nn.Module, modules: list[nn.Module], device: torch.device) -> Iterator[Change]:
    """A map that names one device is not dispatched, and can still leave out a module."""
    strays = {part for part in modules for buffer in own_buffers(part).values() if buffer is not None and buffer.is_cpu}
    for name, module in model.named_modules() if strays else ():
        if module in strays:
            action = f"moved to {device}: its buffers were left on the CPU"
            yield Change(name, action, functools.partial(move_cpu_buffers, module, device))


def _install_entries(model: nn.Module, modules: list[nn.Module]) -> None:
    for module in modules:
        Entry(outermost=module is model).install(module)
