"""Puts one partitioned model under the runtime, with or without an engine."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from zero3_shim.runtime import calls, explicit, traffic
from zero3_shim.runtime.attachments import Attachment
from zero3_shim.runtime.cache import Cache
from zero3_shim.runtime.limits import Limits
from zero3_shim.runtime.placeholder import Placeholder, placeholder_for
from zero3_shim.runtime.watchdog import module_names
from zero3_shim.runtime.weights import Group, Weight, weight_of
from zero3_shim.upstream import partitions, stage3
from zero3_shim.upstream.tensors import keep_full_shape_for_gradients

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Runtime:
    def __init__(self, model: nn.Module, config: Mapping[str, Any], engine: Any = None) -> None:
        self.model, self.config, self.engine = model, config, engine
        self.consolidated = False  # whether the engine has just gathered a state dict for rank 0
        params: list[Any] = [param for param in model.parameters() if partitions.is_partitioned(param)]
        self._element_size = max(params, key=lambda param: param.ds_numel).element_size()
        optimizer = None if engine is None else stage3.Stage3Optimizer.of(engine)
        quantized = engine is not None and bool(config["zero_optimization"].get("zero_quantized_weights"))
        self.cache = Cache(Limits.read(config, self._element_size, keeps=False), optimizer, quantized)
        self.cache.runtime = self
        self._groups = itertools.count()
        self._hooks: list[Any] = []
        self._accumulators: list[object] = []
        partitions.intercept(explicit.gather, explicit.partition)
        traffic.lockstep()
        traffic.caches.add(self.cache)
        self._adopt()
        self._hook()

    def keep_weights(self) -> None:
        """Keep whole, between passes, as much as stock DeepSpeed holds at its peak."""
        self.cache.limits = Limits.read(self.config, self._element_size, keeps=self.cache.optimizer is not None)
        self.cache.may_borrow = True
        if self.cache.keeps_all:
            self._hook()

    def stop_training(self) -> None:
        self._accumulators.clear()  # the garbage collector cannot see through them to the parameters
        if self.cache.optimizer is not None:
            self.cache.optimizer.retired = True

    def remove(self) -> None:
        calls.reset()
        self.stop_training()
        self._unhook()
        for weight in self.cache.weights:
            if weight_of(weight.param) is weight:
                weight.abandon()
        for module in self.model.modules():
            stage3.unwatch_parameters(module)
        traffic.caches.discard(self.cache)

    def _adopt(self) -> None:
        """Take in the partitioned weights that are new, in groups of neighbours."""
        self._seen = partitions.partitioned_so_far()
        cache, group = self.cache, None
        for name, module in self.model.named_modules():
            module_names[module] = name
            stage3.watch_parameters(module, _on_access)
            own = dict.fromkeys(p for p in module._parameters.values() if partitions.is_partitioned(p))  # type: ignore[arg-type]
            new: list[Any] = [param for param in own if weight_of(param) is None]
            size = sum(param.ds_numel for param in new)
            if new and (group is None or group.size + size > cache.limits.group):
                group = Group(cache, next(self._groups))
            for param in new:
                assert group is not None
                if param.requires_grad and cache.optimizer is not None:
                    self._accumulators.append(keep_full_shape_for_gradients(param, param.ds_shape))
                weight = Weight(param, group, placeholder_for(param.__class__))
                group.weights.append(weight)
                group.size += weight.size
                cache.weights.append(weight)
                cache.total += weight.size

    def _hook(self) -> None:
        self._unhook()
        for module, weights in self._calls(self.model, False, set()):
            before, after = _Before(self, weights), _After()
            self._hooks.append(module.register_forward_pre_hook(before, prepend=True))
            self._hooks.append(module.register_forward_hook(after, always_call=True))

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _calls(self, module: nn.Module, is_item: bool, seen: set[nn.Module]) -> list[tuple[nn.Module, list[Weight]]]:
        """Each module to hook, with its weights.

        If the whole model stays cached, one pair of hooks does for a layer. Otherwise a weight could be dropped
        before a loss that left the layer by a side door, such as an attribute, is done with it.
        """
        if module in seen:
            return []
        seen.add(module)
        called = type(module).forward is not nn.Module.forward
        if called and is_item and self.cache.keeps_all:
            weights = list(dict.fromkeys(weight for inner in module.modules() for weight in _own_weights(inner)))
            if sum(weight.size for weight in weights) <= self.cache.limits.group:
                return [(module, weights)] if weights else []
        are_items = isinstance(module, _CONTAINERS)
        inner_calls = [call for child in module.children() for call in self._calls(child, are_items, seen)]
        own = _own_weights(module)
        return [(module, own), *inner_calls] if called and (own or inner_calls or module is self.model) else inner_calls

    def refresh(self) -> None:
        """Before a pass. `zero.Init` may have run again, as it does in `resize_token_embeddings`."""
        partitions.route_linear(_costs_nothing_to_hold)
        if self._seen != partitions.partitioned_so_far():
            self._seen = partitions.partitioned_so_far()
            if any(partitions.is_partitioned(p) and weight_of(p) is None for p in self.model.parameters()):
                self._adopt()  # the hooks stay, since one of them is running; an unhooked weight is found on access


def runtime_of(model: nn.Module) -> Runtime | None:
    weight = next(filter(None, map(weight_of, model.parameters())), None)
    return None if weight is None else weight.cache.runtime


def runtimes_within(model: nn.Module) -> list[Runtime]:
    modules = model.modules() if traffic.caches else ()
    return list(dict.fromkeys(weight.cache.runtime for module in modules for weight in _own_weights(module)))


def _own_weights(module: nn.Module) -> list[Weight]:
    return list(filter(None, map(weight_of, module._parameters.values())))


class _Before(Attachment):
    def __init__(self, runtime: Runtime, weights: list[Weight]) -> None:
        self._runtime, self._weights = runtime, weights

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any) -> None:
        if not calls.state.stack:
            self._runtime.refresh()
        calls.enter(self._weights, self._runtime.cache)


class _After(Attachment):
    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, output: Any) -> None:
        calls.leave(output)


def _costs_nothing_to_hold(param: Any) -> bool:
    weight = weight_of(param)
    return weight is not None and (weight.cache.keeps_all or weight.persistent or not torch.is_grad_enabled())


def _on_access(param: Any) -> None:
    """A module may hand another's weight straight to a compiled kernel, which no placeholder would notice."""
    if isinstance(param, Placeholder) and calls.state.stack and calls.current_kind():
        calls.extend(weight_of(param))  # type: ignore[arg-type]
