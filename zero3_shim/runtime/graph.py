"""Finds the nodes of the autograd graph at which a call's backward begins, or begins again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from zero3_shim.compat.tensors import base_of, next_sequence_number, sequence_number, tree_map_only


class _Marker(torch.autograd.Function):
    @staticmethod
    def forward(output: Tensor) -> Tensor:
        return output.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def output_nodes(output: Any) -> set[Any]:
    if isinstance(output, Tensor):
        if not output.requires_grad:
            return set()
        # Changing a view in place takes its own node out of the graph.
        return {tensor.grad_fn for tensor in (output, base_of(output)) if tensor is not None} - {None}
    if isinstance(output, (tuple, list)):
        items: Any = output
    elif isinstance(output, Mapping):
        items = output.values()
    elif dataclasses.is_dataclass(output):
        items = [getattr(output, field.name, None) for field in dataclasses.fields(output)]
    else:
        slots = [getattr(output, name, None) for kind in type(output).__mro__ for name in _slots_of(kind)]
        items = [value for value in (*getattr(output, "__dict__", {}).values(), *slots) if isinstance(value, Tensor)]
    return {node for item in items for node in output_nodes(item)}


def _slots_of(kind: type) -> Any:
    slots = vars(kind).get("__slots__", ())
    return [slots] if isinstance(slots, str) else slots


def made_last(output: Any) -> Any:
    """`output`, with nodes newer than all the call's others, which backward therefore reaches first.

    A module may compute a loss after its output, and keep that as an attribute.
    """
    newest = next_sequence_number() - 1
    if not isinstance(output, (Tensor, tuple, list, dict)) or newest in map(sequence_number, output_nodes(output)):
        return output
    return tree_map_only(Tensor, lambda tensor: _Marker.apply(tensor) if tensor.requires_grad else tensor, output)


def nodes_after_copies(nodes: set[Any], first: int) -> set[Any]:
    """Where backward returns from another device, among the nodes behind `nodes` that were made from `first` on.

    Autograd keeps order only within one device, so an earlier call's backward may have begun meanwhile.
    """
    made_by_call = range(first, next_sequence_number())
    found, seen, pending = set(), set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        is_copy = "Copy" in node.name()
        for earlier, _ in node.next_functions:
            if earlier is not None and sequence_number(earlier) in made_by_call:
                if is_copy:
                    found.add(earlier)
                if earlier not in seen:
                    seen.add(earlier)
                    pending.append(earlier)
    return found
