"""Puts a residual block that the map has cut back on one device."""

import functools
from collections import Counter
from collections.abc import Iterator

import torch

from zero3_shim.compat.dispatch import device_map
from zero3_shim.device_map.structure import Node
from zero3_shim.device_map.tensors import CPU, move_own_tensors, own_tensors, size_of
from zero3_shim.plans import Change

_HEADROOM = 0.05  # of a device's memory, left for activations


class Room(dict[torch.device, int]):
    """The bytes that each device can still take, as a plan hands them out."""

    def __missing__(self, device: torch.device) -> int:
        backend = getattr(torch, device.type)
        if device.type == "mps":
            total = backend.recommended_max_memory()
            free = total - backend.current_allocated_memory()
        else:
            free, total = backend.mem_get_info(device)
        if hasattr(backend, "memory_reserved"):  # torch's allocator reuses what it has cached
            free += backend.memory_reserved(device) - backend.memory_allocated(device)
        self[device] = max(free - int(total * _HEADROOM), 0)
        return self[device]

    def take(self, device: torch.device, size: int) -> bool:
        fits = size <= self[device]
        self[device] -= size * fits
        return fits


def plan_blocks(root: Node, room: Room) -> list[Change]:
    """Also writes the planned devices into the tree. A block that fits nowhere is refused before anything moves."""
    changes = []
    for block in _cut_blocks(root):
        held: Counter[torch.device] = Counter()
        for node in block.walk():
            for tensor in own_tensors(node.module):
                held[tensor.device] += 0 if tensor.is_meta else size_of([tensor])
        candidates = sorted(block.mapped - {CPU}, key=lambda device: (-held[device], str(device)))
        needs = {device: held.total() - held[device] for device in candidates}
        cut = f"{type(block.module).__name__} is cut across {' and '.join(sorted(map(str, block.mapped)))}"
        target = next((device for device in candidates if room.take(device, needs[device])), None)
        if target is None:
            return [Change(block.name, f"refused: {cut}", functools.partial(_refuse, block, cut, needs, room))]
        for device in set(candidates) - {target}:
            room[device] += held[device]
        join = functools.partial(_join, root, block, target)
        changes.append(Change(block.name, f"moved whole to {target}: the {cut}", join))
        for node in block.walk():
            node.device, node.moved_to, node.mapped = node.device and target, None, {target}
    return changes


def _cut_blocks(node: Node) -> Iterator[Node]:
    if node.is_block and len(node.mapped) > 1:
        yield node
    else:
        for child in node.children:
            if child.children:
                yield from _cut_blocks(child)


def _join(root: Node, block: Node, device: torch.device) -> None:
    for node in block.walk():
        move_own_tensors(node.name, node.module, device)
        if node.hook is not None:
            node.hook.execution_device = device
    places = device_map(root.module)
    for name, place in places.items():
        if f"{name}.".startswith(f"{block.name}.") and place not in ("cpu", "disk"):
            places[name] = device.index if isinstance(place, int) else str(device)


def _refuse(block: Node, cut: str, needs: dict[torch.device, int], room: Room) -> None:
    name = type(block.module).__name__
    shortfalls = "; ".join(
        f"{device} needs {need:,} bytes and can spare {room[device]:,}" for device, need in needs.items()
    )
    raise RuntimeError(
        f"zero3_shim: in the device_map, {block.name} of class {cut}, so its forward would find tensors that are not "
        f"on the same device. No device has room for the whole block ({shortfalls}). Make the map again with "
        f"no_split_module_classes=[{name!r}], or give {block.name!r} one entry in a map written by hand."
    )
