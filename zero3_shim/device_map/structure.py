"""A model as a tree that tells stacks of layers, which may span devices, from residual blocks, which may not."""

import dis
import functools
import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from zero3_shim.compat.dispatch import device_hook, is_transformers_model, unsplittable_classes
from zero3_shim.compat.modules import own_buffers, own_children, own_parameters
from zero3_shim.device_map.tensors import CPU, as_device, working_device

_ADDITION = re.compile(r"\+=?|(BINARY|INPLACE)_ADD|(\w+_)?add(cmul)?_?")
_OTHER_JOIN = re.compile(r"[-*/@]=?|(BINARY|INPLACE)_(\w*MULTIPLY|SUBTRACT|TRUE_DIVIDE)|cat|concat|stack|matmul|einsum")


@dataclass(slots=True, eq=False)
class Node:
    name: str
    module: nn.Module
    hook: Any
    children: list["Node"] = field(default_factory=list)
    device: torch.device | None = None  # where its hook sends inputs
    moved_to: torch.device | None = None  # where its weights are instead
    mapped: set[torch.device] = field(default_factory=set)  # the devices that the map still gives it and its parts
    has_tensors: bool = False
    is_residual: bool = False  # it, or a part of it, adds tensors
    is_trunk: bool = False  # it holds a stack of layers
    is_block: bool = False  # it joins its parts' outputs, so they must share a device

    def walk(self) -> Iterator["Node"]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += node.children[::-1]

    def embeddings(self) -> list["Node"]:
        """The embeddings that a trunk calls ahead of its layers, the tokens' first."""
        parts = (part for part in self.children if not part.is_trunk) if self.is_trunk else ()
        return [node for part in parts for node in part.walk() if isinstance(node.module, nn.Embedding)]

    def head(self) -> "Node | None":
        """The last part of a model whose forward takes that part's output to be on its own device."""
        parts = [part for part in self.children if part.has_tensors]
        if len(parts) < 2 or parts[-1].is_trunk or not is_transformers_model(self.module):
            return None
        kind: type = type(self.module)
        careless = not _words(kind) & {"to", "loss_function"} and any(
            isinstance(p.module, nn.Linear) for p in parts[-1].walk()
        )
        return parts[-1] if careless and has_forward(parts[-1].module) else None


def survey(model: nn.Module) -> Node:
    root = _survey("", model, frozenset(), set())
    root.is_trunk, root.is_block = True, False
    return root


def has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def _survey(name: str, module: nn.Module, unsplittable: frozenset[str], ancestors: set[int]) -> Node:
    node = Node(name, module, device_hook(module))
    node.has_tensors = bool(own_parameters(module) or own_buffers(module))
    if own_children(module):
        unsplittable = unsplittable.union(unsplittable_classes(module))
        ancestors.add(id(module))
        for key, child in own_children(module).items():
            if child is not None and id(child) not in ancestors:
                node.children.append(_survey(f"{name}.{key}" if name else key, child, unsplittable, ancestors))
        ancestors.remove(id(module))
        _classify(node, type(module).__name__ in unsplittable)
    _locate(node)
    return node


def _classify(node: Node, declared: bool) -> None:
    kind: type = type(node.module)
    adds, joins = _arithmetic(kind)
    residual_kinds = [type(child.module) for child in node.children if child.is_residual]
    is_list = isinstance(node.module, nn.ModuleList | nn.Sequential)
    is_stack = len(residual_kinds) > (0 if is_list else len(set(residual_kinds)))
    is_adapter = kind.__module__.startswith("peft.")  # it adds, but stands for one layer of a block
    node.has_tensors |= any(child.has_tensors for child in node.children)
    node.is_residual = declared or bool(residual_kinds) or (adds and not is_adapter)
    node.is_trunk = not declared and (
        is_stack or is_transformers_model(node.module) or any(child.is_trunk for child in node.children)
    )
    node.is_block = declared or (joins and not node.is_trunk)


def _locate(node: Node) -> None:
    hook = node.hook
    if hook is not None and hook.execution_device is not None:
        node.device = as_device(hook.execution_device)
        if not hook.offload and (device := working_device(node.module, node.device)) != node.device:
            node.moved_to = device
        if node.moved_to or getattr(hook, "left", None):
            return  # the user's placement, not the map's
        node.mapped.add(node.device)
    for child in node.children:
        node.mapped |= child.mapped
    if hook is None and node.mapped:  # a map may name single parameters, which get no hook
        own = (weight for weight in own_parameters(node.module).values() if weight is not None and not weight.is_meta)
        node.mapped |= {weight.device for weight in own} - {CPU}


@functools.cache
def _arithmetic(kind: type) -> tuple[bool, bool]:
    """Whether the class's forward adds, and whether it joins values in any way, rather than only chain its parts."""
    adds = any(map(_ADDITION.fullmatch, _words(kind)))
    return adds, adds or any(map(_OTHER_JOIN.fullmatch, _words(kind)))


@functools.cache
def _words(kind: type) -> set[str]:
    """The operators and names in the class's forward."""
    code = getattr(inspect.unwrap(inspect.getattr_static(kind, "forward")), "__code__", None)
    if code is None:
        return set()
    steps = dis.get_instructions(code)
    return {step.argrepr if step.opname == "BINARY_OP" else step.opname for step in steps} | set(code.co_names)
