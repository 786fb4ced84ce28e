"""Ends "Expected all tensors to be on the same device" in models that a device_map has placed.

accelerate decides once, at dispatch, where each module's inputs go. That is wrong for a block that the map cuts, a
module moved or swapped in later, a cache, and (up to transformers 4.44 at least) a mask whose embedding is not on the
first device. A model on one device gets no hooks at all. See docs/device-map.md.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from zero3_shim.fixes.change import Change
from zero3_shim.fixes.device_map.entry import Entry, is_placed_elsewhere, plan_layout, weight_devices
from zero3_shim.fixes.device_map.tensors import modules_of
from zero3_shim.upstream.dispatch import device_hook, device_map, is_transformers_model


def plan(model: nn.Module, engine: Any) -> Iterator[Change]:
    if engine is not None:
        return
    for prefix, placed in _placed_models("", model):
        for change in _plan_model(placed):
            yield dataclasses.replace(change, target=f"{prefix}.{change.target}".strip("."))


def _placed_models(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The outermost models of transformers or accelerate. Other code may move its own tensors, and is left to."""
    if is_transformers_model(module) or device_map(module) or device_hook(module):
        yield name, module
    elif module._modules:
        for key, child in module.named_children():
            yield from _placed_models(f"{name}.{key}", child)


def _plan_model(model: nn.Module) -> Iterator[Change]:
    modules = modules_of(model)
    on_accelerator = any(device.type not in ("cpu", "meta") for device in weight_devices(modules))
    # A quantised model on the CPU is there to be moved a layer at a time.
    placed = on_accelerator or any(map(device_hook, modules)) or getattr(model, "is_quantized", False)
    if not placed or is_placed_elsewhere(modules):
        return
    yield from plan_layout(model, modules)
    entries = [module for module in modules if module is model or is_transformers_model(module)]
    if missing := [module for module in entries if Entry.of(module) is None]:
        action = "inputs on another device are brought to it, and later moves and swaps are followed"
        yield Change("", action, functools.partial(_install_entries, model, missing))


def _install_entries(model: nn.Module, modules: list[nn.Module]) -> None:
    for module in modules:
        Entry(outermost=module is model).install(module)
