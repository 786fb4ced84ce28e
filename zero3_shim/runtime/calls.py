"""Keeps weights whole while they are in use: during a call, and again while its backward runs."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from zero3_shim.runtime import traffic
from zero3_shim.runtime.cache import Cache
from zero3_shim.runtime.lockstep import END_OF_FORWARD
from zero3_shim.runtime.weights import Weight
from zero3_shim.upstream import engines
from zero3_shim.upstream.tensors import after_backward_pass, backward_pass

_clock = itertools.count()


class Call:
    __slots__ = ("backward", "began", "ended", "weights")

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self.began = self.ended = next(_clock)
        self.backward: int | None = None  # the backward pass for which its weights are shown


class _State:
    """One for the process: a teacher may run inside a student's forward, and backward has a thread of its own."""

    def __init__(self) -> None:
        self.stack: list[Call] = []
        self.kind = ""  # of the forward pass that is running
        self.caches: dict[Cache, None] = {}  # that the pass has used
        self.at_end = contextlib.ExitStack()
        self.in_backward: list[Call] = []
        self.recomputed: list[Call] = []
        self.backward_passes: set[int] = set()


state = _State()


def show(weights: Sequence[Weight], kind: str, patient: bool = False) -> None:
    for weight in weights:
        weight.users += 1
    try:
        if kind:
            if weights[0].cache not in state.caches:
                _join_pass(weights[0].cache, kind)
            traffic.fetch_for_call(weights, kind)
        else:
            traffic.fetch_loose(weights, patient)
    except BaseException:
        hide(weights)
        raise
    for weight in weights:
        weight.show()


def hide(weights: Sequence[Weight]) -> None:
    for weight in weights:
        weight.users -= 1
        if not weight.users:
            weight.hide()


def current_kind() -> str:
    return "backward" if backward_pass() is not None else state.kind


def enter(weights: Sequence[Weight], cache: Cache | None = None, kind: str = "") -> None:
    """Begin a call. Given its model's `cache`, an outermost call begins a pass too."""
    call = Call(())
    state.stack.append(call)
    if cache is not None and not current_kind():
        state.kind = kind or ("forward" if torch.is_grad_enabled() else "evaluation")
        if cache.guarded:
            state.at_end.callback(engines.withhold_announcement())
        _join_pass(cache, state.kind)
    elif cache is not None and state.kind == "generate" and len(state.stack) == 2:
        cache.restart()  # the next token
    if weights:
        show(weights, current_kind())
        call.weights = weights


def extend(weight: Weight) -> None:
    """The running call uses a weight that is not its own."""
    show([weight], current_kind())
    state.stack[-1].weights = [*state.stack[-1].weights, weight]


def leave(output: Any) -> None:
    call = state.stack.pop()
    call.ended = next(_clock)
    for weight in call.weights:
        if weight.param._version != weight.version and not weight.held:  # a module has changed its own weight
            weight.version = weight.param._version
            weight.store(weight.param.data)
    if call.weights and torch.is_grad_enabled():
        for node in _nodes_behind(output):
            node.register_prehook(lambda gradients: _before_backward(call))
    if call.weights and backward_pass() is not None:
        # A checkpoint is recomputing, and will look at the weights that it saved once it is done.
        _watch_backward_pass()
        state.recomputed.append(call)
    else:
        hide(call.weights)
    if not state.stack and state.kind:
        _end_forward()


@contextlib.contextmanager
def using(weights: Sequence[Weight], cache: Cache | None = None, kind: str = "") -> Iterator[list[Any]]:
    """A call as a block of code, which puts its outputs in the list."""
    outputs: list[Any] = []
    try:
        enter(weights, cache, kind)
        yield outputs
    finally:
        leave(outputs)


def finish_caches(backward_follows: bool = False) -> None:
    caches, state.caches = state.caches, {}
    for cache in caches:
        cache.finish_pass(backward_follows)


def reset() -> None:
    """After an exception or Ctrl-C in the middle of a pass."""
    for call in [*state.stack, *state.in_backward, *state.recomputed]:
        hide(call.weights)
    state.at_end.close()
    state.__init__()  # type: ignore[misc]


def _join_pass(cache: Cache, kind: str) -> None:
    state.caches[cache] = None
    if kind == "backward":
        return
    cache.drop_stale()
    wants_room = kind == "generate" or (kind == "evaluation" and _keeps_room(cache))
    if wants_room and cache.may_borrow and cache.total > cache.limits.kept:
        traffic.measure_room(cache)
    cache.roomy_now = wants_room and bool(cache.roomy)
    cache.trim(cache.budget)


def _keeps_room(cache: Cache) -> bool:
    """Whether borrowed memory may outlast a pass. A teacher's would add to the peak of its student's step."""
    if cache.optimizer is not None:
        return True  # it is given back when the next training pass begins
    return cache.runtime.engine is not None and all(other.optimizer is None for other in traffic.caches)


def _end_forward() -> None:
    state.at_end.close()
    kind, state.kind, caches = state.kind, "", list(state.caches)
    lenders = [cache for cache in caches if not _keeps_room(cache)]
    finish_caches(backward_follows=kind == "forward")
    if traffic.lockstep().usable:
        with traffic.guarded(any(cache.guarded for cache in caches)) as steps:
            steps.meet(END_OF_FORWARD)
    for cache in lenders:
        cache.give_back_room()


def _before_backward(call: Call) -> None:
    """Autograd runs nodes in the reverse order of their making, so calls that began after this one ended are done."""
    running = _watch_backward_pass()
    if call.backward == running:
        return
    done = [other for other in state.in_backward if other.began > call.ended]
    recomputed, state.recomputed = state.recomputed, []
    for other in done:
        state.in_backward.remove(other)
        hide(other.weights)
    show(call.weights, "backward")
    call.backward = running
    state.in_backward.append(call)
    for other in recomputed:
        hide(other.weights)


def _watch_backward_pass() -> int | None:
    running = backward_pass()
    if running is not None and running not in state.backward_passes:
        state.backward_passes.add(running)
        after_backward_pass(lambda: _after_backward(running))
    return running


def _after_backward(finished: int) -> None:
    state.backward_passes.discard(finished)
    for call in [*state.recomputed, *(call for call in state.in_backward if call.backward == finished)]:
        hide(call.weights)
    state.recomputed, state.in_backward = [], [call for call in state.in_backward if call.backward != finished]


def _nodes_behind(output: Any) -> set[Any]:
    if isinstance(output, Tensor):
        if not output.requires_grad:
            return set()
        # Changing a view in place takes its own node out of the graph.
        return {tensor.grad_fn for tensor in (output, output._base) if tensor is not None} - {None}
    if isinstance(output, (tuple, list)):
        items: Any = output
    elif isinstance(output, Mapping):
        items = output.values()
    elif dataclasses.is_dataclass(output):
        items = vars(output).values()
    else:
        items = [value for value in getattr(output, "__dict__", {}).values() if isinstance(value, Tensor)]
    return {node for item in items for node in _nodes_behind(item)}
