"""Takes over a running engine: removes its module hooks, and joins its backward, step and checkpoints."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from zero3_shim.compat import engines, sites, stage3
from zero3_shim.compat.tensors import without_subclasses
from zero3_shim.interpose import Registry
from zero3_shim.runtime import collectives, gathered
from zero3_shim.runtime.context import context
from zero3_shim.runtime.model import Options, ShardedModel
from zero3_shim.runtime.param import still_sharded
from zero3_shim.runtime.reduction import GradientReducer
from zero3_shim.runtime.sizes import GROUP_BYTES, users_number
from zero3_shim.runtime.sync.protocol import Level

_STEP_BYTES_PER_ELEMENT = 12  # an fp32 gradient and the optimizer's temporaries
_SPARE_BYTES = 128 * 2**20


class EngineLink:
    def __init__(self, engine: Any, options: Options) -> None:
        self.engine, self.wraps = engine, Registry()
        self.optimizer = stage3.Stage3Optimizer.of(engine)
        self.consolidated = False  # whether the engine has just gathered a state dict for rank 0
        self._stepping = False
        self._take_over_hooks(stage3.offload_of(engine))
        self.model = ShardedModel(engine.module, engines.as_written(engines.config_of(engine)), options, self)
        self.wraps.wrap(engine, sites.SAVE_MODULE, self._with_empty_placeholders)
        self.wraps.wrap(engine, sites.LOAD_MODULE, self._with_empty_placeholders)
        self.wraps.wrap(engine, sites.CONSOLIDATE, self._consolidate)
        self.wraps.wrap(engine.optimizer, sites.DESTROY, self._destroy)
        if self.optimizer is not None:
            self._take_over_training(self.optimizer)

    def detach(self, restore_hooks: bool = False) -> None:
        """Without `restore_hooks` the engine is finished with: it is being destroyed, or another takes its model."""
        self.wraps.close()
        if restore_hooks:
            stage3.restore_module_hooks(stage3.offload_of(self.engine))
        elif self.optimizer is not None:
            self.optimizer.ignore_gradients()
        self.model.drop_engine()

    def _take_over_hooks(self, offload: Any) -> None:
        stage3.remove_module_hooks(offload)
        for site in (sites.REGISTER_HOOKS, sites.OLD_REGISTER_HOOKS):  # TRL calls these after generating
            if hasattr(offload, site.attribute):
                self.wraps.wrap(offload, site, lambda *args, **kwargs: None)
        if checker := stage3.trace_checker(offload):
            self.wraps.wrap(checker, sites.COMPARE_TRACES, lambda *args, **kwargs: None)
        self.wraps.wrap(offload, sites.RESHARD_ALL, self._reshard_all)

    def _take_over_training(self, optimizer: stage3.Stage3Optimizer) -> None:
        bucket = users_number(self.model.config, "reduce_bucket_size")
        if bucket is None:
            element_size = next(iter(optimizer.params.values())).element_size()
            bucket = min(self.engine.zero_reduce_bucket_size(), GROUP_BYTES // element_size)
        self.reducer = GradientReducer(optimizer, bucket, self.model.options.rank_guard)
        optimizer.hook_leaves_by_parameter()
        self.wraps.wrap(self.engine, sites.BACKWARD, self._backward)
        self.wraps.wrap(optimizer.stock, sites.GRADIENT_READY, functools.partial(self._gradient_ready, optimizer))
        self.wraps.wrap(optimizer.stock, sites.BACKWARD_DONE, self._backward_done)
        self.wraps.wrap(optimizer.stock, sites.STEP, self._step)
        self.wraps.replace(optimizer.stock, sites.PERSISTENT, [])
        self.wraps.wrap(optimizer.stock, sites.CHECKPOINT_DONE, self._then_unshard_persistent)

    def _backward(self, stock: Callable[..., Any], loss: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A rank whose batch reached no trained weight must still take part."""
        if not isinstance(loss, Tensor) or loss.requires_grad:
            return stock(loss, *args, **kwargs)
        result = stock(loss.detach().requires_grad_().clone(), *args, **kwargs)
        if not self.reducer.reduced_any:
            raise RuntimeError("element 0 of tensors does not require grad and does not have a grad_fn, on any rank")
        return result

    def _gradient_ready(self, optimizer: stage3.Stage3Optimizer, stock: Any, param: Tensor, *group: int) -> None:
        if not optimizer.defers_reduction():
            self.reducer.collect(param)

    def _backward_done(self, stock: Callable[[], None]) -> None:
        self.reducer.finish_backward()
        stock()

    def _step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with collectives.coordinator().guarded(self.model.options.rank_guard) as ranks:
            ranks.meet(Level.TOGETHER, "the optimizer step")
        self.model.cache.stop_borrowing()
        self.consolidated, self._stepping = False, True
        try:
            with without_subclasses():
                return self._then_unshard_persistent(stock, *args, **kwargs)
        finally:
            self._stepping = False

    def _then_unshard_persistent(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Small weights are whole between steps, as in stock DeepSpeed, so that one rank can log them."""
        result = stock(*args, **kwargs)
        persistent = [sharded for sharded in self.model.cache.params if sharded.persistent]
        if self._stepping:  # frozen ones are still unsharded, on every rank
            persistent = still_sharded(persistent)
        if persistent:
            with collectives.coordinator().own_collectives():
                self.model.cache.all_gather(persistent, on_demand=True)
        return result

    def _reshard_all(self, stock: Callable[[], None]) -> None:
        context.reset()
        cache = self.model.cache
        for sharded in cache.params:
            gathered.end_hold(sharded)
        if not self._stepping or self.optimizer is None:
            return cache.reshard(cache.params)
        trained = [sharded for sharded in cache.params if sharded.id in self.optimizer.params]
        cache.reshard(trained)
        # The step has a peak of its own, at which stock DeepSpeed holds no weight whole.
        step_bytes = _STEP_BYTES_PER_ELEMENT * sum(sharded.param.partition_numel() for sharded in trained)
        frozen_bytes = sum(sharded.nbytes for sharded in cache.params if sharded.id not in self.optimizer.params)
        cache.trim(0 if min(step_bytes, frozen_bytes) > _SPARE_BYTES else cache.budget)

    def _consolidate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.consolidated = True
        return stock(*args, **kwargs)

    def _with_empty_placeholders(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.model.cache.reshard(self.model.cache.params)
        before, context.placeholders_are_empty = context.placeholders_are_empty, True
        try:
            return stock(*args, **kwargs)
        finally:
            context.placeholders_are_empty = before

    def _destroy(self, stock: Callable[[], None]) -> None:
        self.detach()
        stock()
