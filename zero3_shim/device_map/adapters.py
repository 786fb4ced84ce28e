"""PEFT puts a new adapter on its base weight's device. For an offloaded weight that is `meta`, which holds no data."""

from typing import Any

import torch
from torch import nn

from zero3_shim.compat.dispatch import is_offloaded
from zero3_shim.compat.modules import own_children


def empty_adapter_weights(layer: Any) -> list[str]:
    """Names in `layer`. An adapter that is itself offloaded has a hook, which loads it."""
    return [
        f"{prefix}.{name}"
        for group in getattr(type(layer), "adapter_layer_names", ())
        if (holder := own_children(layer).get(group)) is not None and not any(map(is_offloaded, holder.modules()))
        for prefix, part in holder.named_modules(prefix=group)
        for name, weight in part.named_parameters(recurse=False)
        if weight.is_meta
    ]


def can_restart(model: Any, names: list[str]) -> bool:
    """Whether these are plain LoRA weights, whose first values do not depend on the base weight."""
    configs: list[Any] = [getattr(model, "peft_config", {}).get(name.split(".")[1]) for name in names]
    return all(name.startswith(("lora_A.", "lora_B.", "lora_embedding_")) for name in names) and all(
        getattr(config, "init_lora_weights", None) in (True, False, "gaussian") and not config.use_dora
        for config in configs
    )


def restart_adapters(model: Any, layer: Any, names: list[str], device: torch.device) -> None:
    """Give the weights memory and the first values that their config asks for."""
    for name in names:
        prefix, _, key = name.rpartition(".")
        part, empty = layer.get_submodule(prefix), layer.get_parameter(name)
        part.register_parameter(key, nn.Parameter(torch.randn_like(empty, device=device), empty.requires_grad))
        if isinstance(part, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            part.reset_parameters()
    for adapter in dict.fromkeys(name.split(".")[1] for name in names):
        layer.reset_lora_parameters(adapter, model.peft_config[adapter].init_lora_weights)
