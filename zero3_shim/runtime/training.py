"""Joins a runtime to its engine's backward, step and checkpoints."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from zero3_shim.runtime import calls, explicit, traffic
from zero3_shim.runtime.gradients import Reducer
from zero3_shim.runtime.limits import GROUP_BYTES
from zero3_shim.runtime.lockstep import TOGETHER
from zero3_shim.runtime.model import Runtime
from zero3_shim.runtime.placeholder import as_empty_tensors
from zero3_shim.upstream import engines, stage3
from zero3_shim.upstream.tensors import without_subclasses

_STEP_BYTES_PER_ELEMENT = 12  # an fp32 gradient and the optimizer's temporaries
_SPARE_BYTES = 128 * 2**20


class EngineLink:
    def __init__(self, engine: Any) -> None:
        config = engines.as_written(engines.config_of(engine))
        stage3.take_over_hooks(engine, self._partition_all)
        self.runtime = Runtime(engine.module, config, engine)
        self._cache, self._stepping = self.runtime.cache, False
        for method in ("module_state_dict", "load_module_state_dict"):
            stage3.wrap(engine, method, self._with_empty_tensors)
        stage3.wrap(engine, "_zero3_consolidated_16bit_state_dict", self._consolidate)
        if (optimizer := self._cache.optimizer) is not None:
            bucket = engines.users_number(config, "reduce_bucket_size")
            if bucket is None:
                bucket = min(engine.zero_reduce_bucket_size(), GROUP_BYTES // optimizer.params[0].element_size())
            self._reducer = Reducer(self._cache, optimizer, bucket)
            stage3.wrap(engine, "backward", self._backward)
            stage3.wrap(optimizer.stock, "step", self._step)
            stage3.wrap(optimizer.stock, "destroy", self._destroy)
            stage3.wrap(optimizer.stock, "checkpoint_event_epilogue", self._then_fetch_persistent)

    def _backward(self, stock: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A rank whose batch reached no trained weight must still take part."""
        if not isinstance(loss, Tensor) or loss.requires_grad:
            return stock(loss, *args, **kwargs)
        result = stock(loss.detach().requires_grad_().clone(), *args, **kwargs)
        if not self._reducer.reduced_any:
            raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn, on any rank")
        return result

    def _step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with traffic.guarded(self._cache.guarded) as steps:
            steps.meet(TOGETHER, "the optimizer step")
        self._cache.roomy, self._cache.roomy_now, self.runtime.consolidated = None, False, False
        self._stepping = True
        try:
            with without_subclasses():
                return self._then_fetch_persistent(stock, *args, **kwargs)
        finally:
            self._stepping = False

    def _then_fetch_persistent(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Small weights are whole between steps, as in stock DeepSpeed, so that one rank can log them."""
        result = stock(*args, **kwargs)
        if persistent := [w for w in self._cache.weights if w.persistent and (w.missing or not self._stepping)]:
            with traffic.lockstep().own_collectives():
                self._cache.fetch(persistent, loose=True)
        return result

    def _partition_all(self) -> None:
        calls.reset()
        weights = self._cache.weights
        for weight in weights:
            explicit.let_go(weight)
        if self._stepping and self._cache.optimizer is not None:
            trained = {param.ds_id for param in self._cache.optimizer.params}
            frozen = [weight for weight in weights if weight.id not in trained]
            # The step has a peak of its own, at which stock DeepSpeed holds no weight whole.
            step_bytes = (
                sum(param.partition_numel() for param in self._cache.optimizer.params) * _STEP_BYTES_PER_ELEMENT
            )
            if min(step_bytes, sum(w.size * w.empty.element_size() for w in frozen)) > _SPARE_BYTES:
                self._cache.trim(0)
            weights = [weight for weight in weights if weight.id in trained]
        self._cache.drop(weights)
        self._cache.trim(self._cache.budget)

    def _consolidate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.runtime.consolidated = True
        return stock(*args, **kwargs)

    def _with_empty_tensors(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._cache.drop(self._cache.weights)
        with as_empty_tensors():
            return stock(*args, **kwargs)

    def _destroy(self, stock: Callable[[], None]) -> None:
        self.runtime.stop_training()
        stock()
