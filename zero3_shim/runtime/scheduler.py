"""Keeps weights unsharded while they are in use: during a call, and again while its backward runs."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.integrations import deepspeed as integration

from zero3_shim.compat import sites
from zero3_shim.compat.tensors import after_backward, backward_id, base_of, version_of
from zero3_shim.runtime import collectives
from zero3_shim.runtime.context import PassKind, context
from zero3_shim.runtime.param import ShardedParam
from zero3_shim.runtime.sync.protocol import Level

if TYPE_CHECKING:
    from zero3_shim.runtime.model import ShardedModel

Params = Sequence[ShardedParam]


class Call:
    __slots__ = ("backward_id", "began", "ended", "params")

    def __init__(self) -> None:
        self.params: Params = ()
        self.began = self.ended = next(context.clock)
        self.backward_id: int | None = None  # of the backward pass that is using its weights


def current_kind() -> PassKind | None:
    return context.running.kind if backward_id() is None else PassKind.BACKWARD


def acquire(params: Params, kind: PassKind | None, timed: bool = True) -> None:
    """Begin one use of `params`, in a pass or else on demand."""
    for sharded in params:
        sharded.users += 1
    try:
        if kind is None:
            collectives.unshard_on_demand(params, timed)
        else:
            if params[0].model not in context.running.models:
                _join_pass(params[0].model, kind)
            collectives.unshard_in_pass(params, kind)
    except BaseException:
        release(params)
        raise
    for sharded in params:
        sharded.update_state()


def release(params: Params) -> None:
    for sharded in params:
        sharded.release()


def pre_forward(params: Params, model: "ShardedModel | None" = None, kind: PassKind | None = None) -> None:
    """Begin a call. Given its `model`, an outermost call begins a pass too."""
    running, call = context.running, Call()
    running.stack.append(call)
    if model is not None and current_kind() is None:
        _begin_forward(model, kind or (PassKind.FORWARD if torch.is_grad_enabled() else PassKind.EVALUATION))
    elif model is not None and running.kind is PassKind.GENERATE and len(running.stack) == 2:
        model.cache.prefetcher.restart()  # the next token
    if params:
        acquire(params, current_kind())
        call.params = params


def extend_call(sharded: ShardedParam) -> None:
    """The running call uses a weight that is not its own."""
    acquire([sharded], current_kind())
    call = context.running.stack[-1]
    call.params = [*call.params, sharded]


def post_forward(output: Any) -> None:
    running = context.running
    call = running.stack.pop()
    call.ended = next(context.clock)
    for sharded in call.params:
        if version_of(sharded.param) != sharded.version and not sharded.held:  # a module has changed its own weight
            sharded.version = version_of(sharded.param)
            sharded.write(sharded.param.data)
    if call.params and torch.is_grad_enabled():
        for node in _nodes_behind(output):
            node.register_prehook(lambda gradients: _pre_backward(call))
    if call.params and backward_id() is not None:
        # A checkpoint is recomputing, and will look at the weights that it saved once it is done.
        _watch_backward()
        running.recomputed.append(call)
    else:
        release(call.params)
    if not running.stack and running.kind is not None:
        _end_forward()


@contextlib.contextmanager
def using(params: Params, model: "ShardedModel | None" = None, kind: PassKind | None = None) -> Iterator[list[Any]]:
    """A call as a block of code, which puts its outputs in the list."""
    outputs: list[Any] = []
    try:
        pre_forward(params, model, kind)
        yield outputs
    finally:
        post_forward(outputs)


def finish_pass(backward_follows: bool = False) -> list["ShardedModel"]:
    """Returns the models that took part."""
    models, context.running.models = list(context.running.models), {}
    for model in models:
        model.cache.finish_pass(backward_follows)
    return models


def _begin_forward(model: "ShardedModel", kind: PassKind) -> None:
    context.running.kind = kind
    if model.options.rank_guard:
        # Told of ZeRO-3, transformers runs the layers that LayerDrop dropped, and some models then use the output.
        context.running.wraps.replace(integration, sites.ANNOUNCEMENT, None)
    _join_pass(model, kind)


def _join_pass(model: "ShardedModel", kind: PassKind) -> None:
    context.running.models[model] = None
    if kind is PassKind.BACKWARD:
        return
    cache = model.cache
    cache.reshard_stale()
    wants_memory = kind is PassKind.GENERATE or (kind is PassKind.EVALUATION and _may_keep_borrowing(model))
    if wants_memory and model.options.weight_cache and not cache.keeps_all:
        collectives.measure_free_memory(model)
    cache.borrowing = wants_memory and bool(cache.model_fits)
    cache.trim(cache.budget)


def _may_keep_borrowing(model: "ShardedModel") -> bool:
    """Whether borrowed memory may outlast a pass. A teacher's would add to the peak of its student's step."""
    if model.optimizer is not None:
        return True  # it is given back when the next training pass begins
    return model.link is not None and all(other.optimizer is None for other in context.models)


def _end_forward() -> None:
    running = context.running
    running.wraps.close()
    kind, running.kind = running.kind, None
    models = finish_pass(backward_follows=kind is PassKind.FORWARD)
    ranks = collectives.coordinator()
    if ranks.usable:
        with ranks.guarded(any(model.options.rank_guard for model in models)):
            ranks.meet(Level.END_OF_FORWARD)
    for model in models:
        if not _may_keep_borrowing(model):
            model.cache.stop_borrowing()
            model.cache.finish_pass()


def _pre_backward(call: Call) -> None:
    """Autograd runs nodes in the reverse order of their making, so calls that began after this one ended are done."""
    running, this_backward = context.running, _watch_backward()
    if call.backward_id == this_backward:
        return
    for done in [other for other in running.in_backward if other.began > call.ended]:
        running.in_backward.remove(done)
        release(done.params)
    acquire(call.params, PassKind.BACKWARD)
    call.backward_id = this_backward
    running.in_backward.append(call)
    _release_recomputed()


def _watch_backward() -> int | None:
    this_backward = backward_id()
    if this_backward is not None and this_backward not in context.running.backward_ids:
        context.running.backward_ids.add(this_backward)
        after_backward(lambda: _post_backward(this_backward))
    return this_backward


def _post_backward(finished: int) -> None:
    running = context.running
    running.backward_ids.discard(finished)
    _release_recomputed()
    for done in [call for call in running.in_backward if call.backward_id == finished]:
        running.in_backward.remove(done)
        release(done.params)


def _release_recomputed() -> None:
    while context.running.recomputed:
        release(context.running.recomputed.pop().params)


def _nodes_behind(output: Any) -> set[Any]:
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
        items = vars(output).values()
    else:
        items = [value for value in getattr(output, "__dict__", {}).values() if isinstance(value, Tensor)]
    return {node for item in items for node in _nodes_behind(item)}
