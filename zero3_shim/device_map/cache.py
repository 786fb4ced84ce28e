"""Moves one layer's part of a transformers cache, in each layout that caches have had."""

import functools
from typing import Any

import torch

from zero3_shim.compat.modules import BUFFERS, CHILDREN
from zero3_shim.compat.tensors import keep_static_address


def is_cache(value: Any) -> bool:
    kind: type = type(value)
    return _is_cache_class(kind)


@functools.cache
def _is_cache_class(kind: type) -> bool:
    return any(base.__name__.endswith("Cache") for base in kind.__mro__) and not issubclass(kind, tuple | list)


def layer_index(module: torch.nn.Module) -> int | None:
    """Which part of a cache the module uses."""
    index = module.__dict__.get("layer_idx")
    return index if isinstance(index, int) else None


def move_cache(cache: Any, device: torch.device, layer: int | None = None) -> None:
    """Move the state of `layer`, or of every layer, to `device`."""
    state = getattr(cache, "__dict__", {})
    if state.get("offloading") or "Offloaded" in type(cache).__name__:
        return  # it keeps layers on the CPU on purpose
    for name, value in list(state.items()):
        if isinstance(value, list):
            for index in range(len(value)) if layer is None else range(len(value))[layer : layer + 1]:
                _move_entry(cache, name, index, device)
        elif is_cache(value):
            move_cache(value, device, layer)
    for inner in state.get(CHILDREN, {}).values():  # an encoder-decoder's two caches, while caches were modules
        move_cache(inner, device, layer)


def share_token_count(cache: Any, device: torch.device) -> None:
    """A static cache counts its tokens on the first layer's device, and the model adds that count to its positions."""
    for layer in getattr(getattr(cache, "self_attention_cache", cache), "layers", [])[:1]:
        count = getattr(layer, "cumulative_length", None)
        if isinstance(count, torch.Tensor) and not count.is_cpu and count.device != device:
            layer.cumulative_length = count.cpu()  # which every device accepts


def _move_entry(cache: Any, name: str, index: int, device: torch.device) -> None:
    entries = getattr(cache, name)
    entry = entries[index]
    if isinstance(entry, torch.Tensor):  # up to 4.53: `key_cache[i]`, `value_cache[i]`
        if entry.device != device:
            entries[index] = _moved(entry, device)
            if f"{name}_{index}" in getattr(cache, BUFFERS, ()):  # a second reference, which would keep the memory
                setattr(cache, f"{name}_{index}", entries[index])
    elif name == "layers":
        _move_values(vars(entry), device)


def _move_values(state: dict[Any, Any], device: torch.device) -> None:
    for key, value in state.items():
        if isinstance(value, torch.Tensor):
            # A counter on the CPU is accepted by every device.
            if value.device != device and (value.dim() or not value.is_cpu):
                state[key] = _moved(value, device)
        elif isinstance(value, dict):
            _move_values(value, device)
        elif key == "device" and value is not None:
            state[key] = device


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A cache is made on `model.device`, which is `meta` when the first weight is offloaded.
    moved = torch.zeros_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    keep_static_address(tensor, moved)
    return moved
