"""Drops layers from a config while keeping one of every kind."""

import re
from typing import Any

from torch import nn

from zero3_shim.rehearse.sizes import Node, nodes

_DEPTH = re.compile(
    r"^(num_|n_)?(\w*(encoder|decoder|hidden|input|output|recurrent)_)?(num_)?layers$|^n_layer$|^depth$"
    r"|^num_(blocks|layers_per_stack|self_attends_per_block)$"
)
# Lists of layer numbers. The model uses each layer in a list of features, so all of those stay.
_MARKED = re.compile(r"(_layers|_indexes|_indices|_idxs|_layer_ids|_layer_idx)$")
_FEATURES = re.compile(r"deepstack|intermediate_layers|feature_layer|target_layers")


def shallower(config: Node, first: int) -> None:
    """Keep the `first` layers of each stack, and any later one whose kind a list in the config sets apart."""
    for node in nodes(config):
        depths = {key: value for key, value in node.items() if _DEPTH.search(str(key)) and type(value) is int}
        kept = {depth: _keep_layers(node, depth, first) for depth in set(depths.values()) if depth > first}
        node |= {key: kept.get(depth, depth) for key, depth in depths.items()}
    for node in nodes(config):  # layers of a tower, named by the config above it
        depth = (node.get("vision_config") or {}).get("num_hidden_layers")
        if depth and isinstance(chosen := node.get("vision_feature_layer"), list):
            node["vision_feature_layer"] = [max(min(index, depth), -depth) for index in chosen]


def _keep_layers(node: Node, depth: int, first: int) -> int:
    lists = {key: value for key, value in node.items() if isinstance(value, list | tuple)}
    per_layer = {key: value for key, value in lists.items() if len(value) == depth}
    numbered = {
        key: value
        for key, value in lists.items()
        if key not in per_layer and _MARKED.search(key) and all(type(i) is int and 0 <= i < depth for i in value)
    }
    counting = [key for key, value in per_layer.items() if list(value) == list(range(depth))]
    overrides = {int(index): value for index, value in (node.get("per_layer_config") or {}).items()}
    shared = node.get("num_kv_shared_layers") or 0  # the last layers, which reuse an earlier one's keys

    kinds: dict[str, int] = {}
    for index in range(depth):
        kind = [value[index] for value in per_layer.values() if len(set(map(repr, value))) <= 4]
        kind += [index in value for value in numbered.values()] + [overrides.get(index), index >= depth - shared]
        kinds.setdefault(repr(kind), index)
    features = {index for key, value in numbered.items() if _FEATURES.search(key) for index in value}
    kept = sorted({*range(first), *kinds.values(), *features})

    node |= {key: [value[index] for index in kept] for key, value in per_layer.items()}
    node |= {key: list(range(len(kept))) for key in counting}
    node |= {key: [kept.index(index) for index in value if index in kept] for key, value in numbered.items()}
    if overrides:
        node["per_layer_config"] = {new: overrides[old] for new, old in enumerate(kept) if old in overrides}
    if shared:
        node["num_kv_shared_layers"] = sum(index >= depth - shared for index in kept)
    if isinstance(node.get("attention_types"), list) and "attention_layers" in per_layer:  # the same, run-length coded
        node["attention_types"] = [[node["attention_layers"], 1]]
    return len(kept)


def structure(model: nn.Module) -> set[tuple[Any, ...]]:
    """The kinds of module, weight and setting that `model` has, wherever in a stack of layers they are."""
    found: set[tuple[Any, ...]] = set()
    for name, module in model.named_modules():
        place = re.sub(r"\d+", "*", name)
        found.add((place, type(module).__name__))
        found.update((place, weight) for weight, _ in module.named_parameters(recurse=False))
        found.update((place, key, value) for key, value in vars(module).items() if _is_setting(key, value))
    return found


def _is_setting(key: str, value: Any) -> bool:
    return isinstance(value, bool | str) and bool(re.search(r"^(is|use|has)_|_type$", key))
