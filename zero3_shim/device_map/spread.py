"""Plans the hooks and the moves of a model that spans devices, or has accelerate's hooks."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from zero3_shim.compat.dispatch import attach, device_hook, device_map, drop_move_guards, unmoved_arguments
from zero3_shim.compat.modules import CONVERT, own_buffers
from zero3_shim.device_map import tensors
from zero3_shim.device_map.adapters import can_restart, empty_adapter_weights, restart_adapters
from zero3_shim.device_map.blocks import Room, plan_blocks
from zero3_shim.device_map.cache import layer_index
from zero3_shim.device_map.hook import AlignDevicesHook
from zero3_shim.device_map.offload import convert, plan_ties
from zero3_shim.device_map.structure import Node, has_forward, survey
from zero3_shim.device_map.tensors import CPU, as_device, own_tensors, weights_of
from zero3_shim.plans import Change, refusal

_EMPTY_ADAPTER = (
    "zero3_shim: the adapter of {} has no data, because PEFT put it on the meta device beside an offloaded "
    "weight. For plain LoRA, call zero3_shim.patch(model) right after get_peft_model. For other adapters, keep the "
    "adapted layers on an accelerator in the device_map, or add the adapter before dispatch_model."
)


def plan_spread(model: nn.Module, in_forward: bool) -> list[Change]:
    return list(_Planner(model, in_forward).changes())


class _Planner:
    def __init__(self, model: nn.Module, in_forward: bool) -> None:
        self.root = survey(model)
        self.in_forward = in_forward
        self.nodes = list(self.root.walk())
        self.room = Room()
        self.dispatched = any(node.hook is not None for node in self.nodes)
        self.places = device_map(model) if self.dispatched else {}
        self.skip_keys = unmoved_arguments(model)
        self.unhooked: list[tuple[nn.Module, torch.device | None]] = []
        self.seen: set[int] = set()

    def changes(self) -> Iterator[Change]:
        root = self.root
        yield from plan_blocks(root, self.room)
        hooks = {id(node.hook): node.hook for node in self.nodes if node.hook is not None}
        if stock := [hook for hook in hooks.values() if not isinstance(hook, AlignDevicesHook)]:
            action = (
                "accelerate's hooks now follow moved weights, bring each layer its cache, and train offloaded weights"
            )
            yield Change("", action, functools.partial(_extend, stock))
        if offloaded := [node.module for node in self.nodes if node.hook is not None and node.hook.offload]:
            yield from plan_ties(root.module)
            if fixed := [module for module in offloaded if CONVERT not in vars(module)]:
                action = "`.to()` on an offloaded module changes where it runs, instead of failing"
                yield Change("", action, functools.partial(_allow_moves, root.module, fixed))
        first = next((node.device for node in self.nodes if node.device), None)
        yield from self._place(root, first or next(weights_of(root.module)).device)
        if self.unhooked:
            action = "hooked the modules that had no hook, so that their inputs reach their weights"
            yield Change("", action, self._attach)
        for node in self.nodes:
            if node.is_trunk and has_forward(node.module):
                yield from self._join_tokens(node)
        head = root.head()
        if (head and head.name) != getattr(root.hook, "head", None):
            yield Change(
                "", "the head's output goes to the device of the labels", functools.partial(self._name_head, head)
            )

    def _place(self, node: Node, inherited: torch.device) -> Iterator[Change]:
        """`inherited` is the device on which the module's parent works."""
        if not node.has_tensors or id(node.module) in self.seen:
            return
        self.seen.add(id(node.module))
        device = self._device_for(node, inherited)
        if node.moved_to and (node.moved_to != CPU or inherited == CPU or any(True for _ in weights_of(node.module))):
            device = node.moved_to
            follow = functools.partial(AlignDevicesHook.follow, node.hook, node.module)
            yield Change(node.name, f"inputs go to {device}, where it now is; its hook said {node.device}", follow)
        elif self.dispatched and device != CPU:
            yield from self._bring_strays(node, device)
        if node.children and (empty := empty_adapter_weights(node.module)):
            yield self._fill_adapters(node, empty, device)
        if node.hook is None and has_forward(node.module):
            if node.is_block or not node.mapped or (len(node.mapped) == 1 and layer_index(node.module) is not None):
                self.unhooked.append((node.module, device))
            elif node is self.root:
                self.unhooked.append((node.module, None))
        for child in node.children:
            yield from self._place(child, device)

    def _device_for(self, node: Node, inherited: torch.device) -> torch.device:
        if node.device:
            return node.device
        if node.mapped:
            parts = (*node.embeddings(), *node.walk())
            return next((part.device for part in parts if part.device and part.mapped), next(iter(node.mapped)))
        place = self.places.get(node.name, "disk")
        return inherited if place in ("cpu", "disk") else as_device(place)

    def _bring_strays(self, node: Node, device: torch.device) -> Iterator[Change]:
        """Tensors that dispatch never saw are still on the CPU. A module with no room elsewhere runs there."""
        module = node.module
        held = own_buffers(module).values() if node.hook is not None else own_tensors(module)
        strays = [tensor for tensor in held if tensor is not None and tensor.is_cpu]
        if strays and self.room.take(device, tensors.size_of(strays)):
            move = tensors.move_cpu_buffers if node.hook else functools.partial(tensors.move_own_tensors, node.name)
            action = f"moved to {device}: the device_map left its tensors on the CPU"
            yield Change(node.name, action, functools.partial(move, module, device))

    def _fill_adapters(self, node: Node, names: list[str], device: torch.device) -> Change:
        # By the first forward, an optimizer holds the empty weights, and a checkpoint may have been loaded into them.
        model = self.root.module
        if self.in_forward or not can_restart(model, names):
            return refusal(node.name, RuntimeError(_EMPTY_ADAPTER.format(node.name)))
        restart = functools.partial(restart_adapters, model, node.module, names, device)
        return Change(node.name, f"its new adapter, which had no data, is initialised on {device}", restart)

    def _join_tokens(self, trunk: Node) -> Iterator[Change]:
        found = trunk.embeddings()
        embeddings = found[:1] + [node for node in found[1:] if node in trunk.children]
        names = tuple(node.name.removeprefix(f"{trunk.name}." if trunk.name else "") for node in embeddings)
        if names != getattr(trunk.hook, "embeddings", ()):
            action = f"masks and positions go to the device of {names[0]}" if names else "its embedding is gone"
            yield Change(trunk.name, action, functools.partial(self._name_embeddings, trunk.module, names))

    def _attach(self) -> None:
        for module, device in self.unhooked:
            hook = AlignDevicesHook(device, io_same_device=module is self.root.module, skip_keys=self.skip_keys)
            attach(module, hook)
            if device is not None:
                hook.follow(module)

    def _name_embeddings(self, module: nn.Module, names: tuple[str, ...]) -> None:
        self._hook_of(module).embeddings = names

    def _name_head(self, head: Node | None) -> None:
        self._hook_of(self.root.module).head = head and head.name
        if head:
            self._hook_of(head.module)

    def _hook_of(self, module: nn.Module) -> Any:
        if device_hook(module) is None:
            attach(module, AlignDevicesHook(skip_keys=self.skip_keys))
        return device_hook(module)


def _extend(hooks: list[object]) -> None:
    for hook in hooks:
        hook.__class__ = AlignDevicesHook


def _allow_moves(model: nn.Module, offloaded: list[nn.Module]) -> None:
    """Older Trainers move even an offloaded model to their device."""
    drop_move_guards(model)
    for module in offloaded:
        vars(module)[CONVERT] = functools.partial(convert, module)
