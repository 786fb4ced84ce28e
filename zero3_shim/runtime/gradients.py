"""Collects whole gradients as backward produces them, and has the ranks reduce the same ones together."""

import weakref
from typing import Any

import torch
from torch import Tensor

from zero3_shim.runtime import calls, traffic
from zero3_shim.runtime.cache import Cache
from zero3_shim.runtime.weights import Weight
from zero3_shim.upstream.stage3 import Stage3Optimizer
from zero3_shim.upstream.tensors import without_subclasses


class Reducer:
    def __init__(self, cache: Cache, optimizer: Stage3Optimizer, bucket: int) -> None:
        self._cache, self._optimizer, self._bucket = cache, optimizer, bucket
        self._pending: dict[int, Tensor] = {}
        self._pending_size = 0
        self._reduced: set[int] = set()  # in this backward pass
        self.reduced_any = False
        traffic.reducers[cache] = weakref.ref(self)
        optimizer.divert_gradients(self._collect, self._finish)

    def _collect(self, param: Any) -> None:
        with without_subclasses():
            gradient, param.grad = param.grad, None
        if gradient is None:
            return
        if param.ds_id in self._pending:  # a reentrant checkpoint delivers a shared weight's gradient in parts
            self._pending[param.ds_id] += gradient
            return
        # A full bucket waits for the next gradient: by then the weight that filled it need no longer be whole.
        if self._pending and self._pending_size + param.ds_numel > self._bucket:
            self._ask(last=False)
        self._pending[param.ds_id] = gradient
        self._pending_size += param.ds_numel

    def _ask(self, last: bool) -> bool:
        with traffic.guarded(self._cache.guarded) as steps:
            return steps.reduce(sorted(self._pending), last)

    def _finish(self) -> None:
        calls.finish_caches()
        while not self._ask(last=True):
            pass
        with without_subclasses():
            self._optimizer.account_for_unused([p for p in self._optimizer.params if p.ds_id not in self._reduced])
        self.reduced_any, self._reduced = bool(self._reduced), set()

    def reduce(self, weights: list[Weight]) -> None:
        """What some rank asked for. Ranks with different gradients ask for more than one bucket between them."""
        for again in (True, False):
            if chosen := [weight for weight in weights if (weight.id in self._reduced) == again]:
                with without_subclasses():
                    self._optimizer.reduce([weight.param for weight in chosen], map(self._take, chosen), again)
        self._reduced.update(weight.id for weight in weights)

    def _take(self, weight: Weight) -> Tensor:
        if weight.id not in self._pending:
            return torch.zeros(weight.param.ds_shape, dtype=weight.empty.dtype, device=weight.empty.device)
        self._pending_size -= weight.size
        return self._pending.pop(weight.id).contiguous()
