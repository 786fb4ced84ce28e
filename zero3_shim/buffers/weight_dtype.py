"""Lets fp32 weights that were added after loading work in a bf16 or fp16 run.

Symptom: "mat1 and mat2 must have the same dtype" in a new head, or in LoRA's fp32 adapters.
Cause: the engine casts nothing once any weight is partitioned. All versions that do not cast the whole model.

Such a weight may be fp32 on purpose, so it stays so wherever DeepSpeed can train it. Only an operation that refuses
the two types is changed: it runs in the training type, as it would under the Trainer's autocast on one GPU.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zero3_shim.compat import engines, partitions, sites, stage3
from zero3_shim.compat.modules import forward_pre_hooks, own_parameters, partitioned_parameters
from zero3_shim.compat.tensors import tree_flatten, tree_map_only
from zero3_shim.plans import Change, Target
from zero3_shim.runtime.context import context
from zero3_shim.runtime.model import ShimHook

_HALF = (torch.half, torch.bfloat16)


def plan(target: Target) -> Iterator[Change]:
    model, config = target.model, target.config
    dtype = engines.training_dtype(config)
    if dtype == torch.float or not partitioned_parameters(model):
        return
    listed, adapters = engines.kept_in_fp32(model, config), _adapter_weights(model)
    mixes = False
    for name, param in model.named_parameters():
        stored = partitions.stored_dtype(param)
        if stored not in (torch.float, *_HALF) or stored == dtype or id(param) in listed:
            continue
        mixes |= stored == torch.float and id(param) not in adapters
        if stored != torch.float or not stage3.can_hold_in_fp32(param, config):
            yield Change(name, f"cast from {stored} to {dtype}", functools.partial(partitions.cast, param, dtype))
    if mixes:
        action = f"operations that refuse a mixture of fp32 and {dtype} run in {dtype}"
        yield Change("", action, functools.partial(_allow_mixtures, model))


def _adapter_weights(model: nn.Module) -> set[int]:
    """PEFT casts an adapter's inputs itself."""
    holders = [getattr(layer, name) for layer in model.modules() for name in _adapter_holders(layer)]
    return {id(param) for holder in holders if isinstance(holder, nn.Module) for param in holder.parameters()}


def _adapter_holders(layer: nn.Module) -> list[str]:
    return [name for name in getattr(type(layer), "adapter_layer_names", ()) if name.startswith("lora_")]


def _allow_mixtures(model: nn.Module) -> None:
    context.wraps.wrap_once(partitions.zero3_linear_function(), sites.MIXED_LINEAR, _zero3_linear)
    for module in model.modules():
        hooked = any(isinstance(hook, _Enter) for hook in forward_pre_hooks(module).values())
        if own_parameters(module) and not hooked and not isinstance(module, torch.jit.ScriptModule):
            enter = _Enter()
            module.register_forward_pre_hook(enter)
            module.register_forward_hook(_Leave(enter), always_call=True)


class _NarrowOnRefusal(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError as error:
            if "type" not in str(error).lower() or (narrowed := _narrowed((args, kwargs or {}))) is None:
                raise
        return func(*narrowed[0], **narrowed[1])


class _Enter(ShimHook):
    def __init__(self) -> None:
        self.modes: list[TorchFunctionMode] = []

    def __call__(self, module: nn.Module, args: Any) -> None:
        self.modes.append(_NarrowOnRefusal().__enter__())


class _Leave(ShimHook):
    def __init__(self, enter: _Enter) -> None:
        self._enter = enter

    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._enter.modes:
            self._enter.modes.pop().__exit__(None, None, None)


def _zero3_linear(stock: Callable[..., Any], input: Tensor, weight: Tensor, *rest: Any) -> Any:
    """Its backward is out of the mode's reach."""
    narrowed = input.dtype != weight.dtype and not torch.is_autocast_enabled() and _narrowed((input, weight, *rest))
    return stock(*narrowed or (input, weight, *rest))


def _narrowed(operands: Any) -> Any:
    """With fp32 tensors cast to the 16-bit type of the others, if there are both."""
    dtypes = {leaf.dtype for leaf in tree_flatten(operands)[0] if isinstance(leaf, Tensor)}
    half = next((dtype for dtype in _HALF if dtype in dtypes), None)
    if half is None or torch.float not in dtypes:
        return None
    return tree_map_only(Tensor, lambda tensor: tensor.to(half) if tensor.dtype == torch.float else tensor, operands)
