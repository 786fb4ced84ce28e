"""What transformers' loaders leave on a model, from which their faults can be told afterwards."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn
from transformers.modeling_utils import PreTrainedModel

from zero3_shim.upstream.load_hooks import BUILDS_ON_META as BUILDS_ON_META
from zero3_shim.upstream.load_hooks import without_zero3
from zero3_shim.upstream.load_shards import is_partitioned


def outermost_pretrained(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, PreTrainedModel):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from outermost_pretrained(child, f"{prefix}{name}.")


def is_custom_and_built_on_meta(model: nn.Module) -> bool:
    """transformers' own models recompute their buffers in `_init_weights`."""
    custom = any(not type(module).__module__.startswith(("transformers.", "torch.")) for module in model.modules())
    return BUILDS_ON_META and custom and "_weight_conversions" in vars(model)


def unwritten_tensors(model: nn.Module) -> Iterator[tuple[str, str, torch.Tensor]]:
    """Attributes on meta, and non-persistent buffers that nothing has written to, with their module's path."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield path, name, value
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if buffer is not None and not buffer.is_meta and not buffer.is_inference() and buffer._version == 0:
                yield path, name, buffer


def built_without_weights(model: Any) -> nn.Module:
    with without_zero3(), torch.random.fork_rng(devices=[]), torch.device("cpu"), init_empty_weights(False):
        return type(model)(copy.deepcopy(model.config))


def weights_not_loaded(model: nn.Module) -> set[str]:
    """transformers 5 marks each weight that it loads. Empty if the model was not loaded at all."""
    marks = {name: hasattr(p, "_is_hf_initialized") for name, p in model.named_parameters() if is_partitioned(p)}
    return {name for name, marked in marks.items() if not marked} if BUILDS_ON_META and any(marks.values()) else set()
