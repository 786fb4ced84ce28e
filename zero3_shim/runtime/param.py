"""A sharded parameter, its states, and the all-gather that unshards it."""

import contextlib
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_shim.compat import partitions
from zero3_shim.compat.tensors import version_of
from zero3_shim.runtime.context import context
from zero3_shim.runtime.observe import profiled

if TYPE_CHECKING:
    from zero3_shim.runtime.model import ShardedModel


class ShardedState(enum.Enum):
    SHARDED = enum.auto()  # this rank holds only its shard
    ALL_GATHERING = enum.auto()
    CACHED = enum.auto()  # unsharded, but still a placeholder, so that every read and write is seen
    IN_USE = enum.auto()  # unsharded, and an ordinary Parameter


@dataclass(eq=False)
class ParamGroup:
    index: int  # in the model
    params: list["ShardedParam"] = field(default_factory=list)
    numel: int = 0


def sharded_param_of(param: Any) -> "ShardedParam | None":
    return getattr(param, "zero3_shim_param", None)


def sharded_params(params: Iterable[Any]) -> list["ShardedParam"]:
    return list(dict.fromkeys(filter(None, map(sharded_param_of, params))))


class ShardedParam:
    def __init__(self, param: Any, model: "ShardedModel", group: ParamGroup, placeholder_class: type) -> None:
        self.param, self.model, self.group = param, model, group
        self.id = partitions.id_of(param)
        self.shape = partitions.whole_shape(param)
        self.numel = self.shape.numel()
        self.persistent = bool(partitions.is_persistent(param))  # small enough to stay unsharded between steps
        self.empty = torch.empty(0, dtype=param.dtype, device=model.device)  # its data while it is sharded
        self.state = ShardedState.SHARDED
        self.unsharded: Tensor | None = None
        self.handle: AllGatherHandle | None = None  # it may have one while unsharded, to serve another rank
        self.users = 0
        self.held = False  # one of its users is DeepSpeed's `GatheredParameters` or `all_gather()`
        self.version = 0  # of the parameter, when its use began
        self.shard_version = 0  # of the shard, when it was all-gathered
        self.gradient_hook: Any = None
        self._plain_class, self._placeholder_class = type(param), placeholder_class
        if partitions.status_of(param) == partitions.AVAILABLE:
            partitions.partition(param)
        partitions.forget_second_shard(param)
        param.zero3_shim_param = context.params[self.id] = self
        self.set_unsharded(None)

    @property
    def nbytes(self) -> int:
        return self.numel * self.empty.element_size()

    def as_plain(self) -> Any:
        """The parameter as DeepSpeed knows it, until the next change of state."""
        self.param.__class__ = self._plain_class
        return self.param

    def update_state(self) -> None:
        if self.unsharded is None:
            self.state = ShardedState.SHARDED if self.handle is None else ShardedState.ALL_GATHERING
        elif not self.users:
            self.state = ShardedState.CACHED
        else:
            partitions.set_status(self.as_plain(), partitions.AVAILABLE)
            if self.state is not ShardedState.IN_USE:
                self.state, self.version = ShardedState.IN_USE, version_of(self.param)
            return
        partitions.set_status(self.param, partitions.NOT_AVAILABLE)
        self.param.__class__ = self._placeholder_class

    def release(self) -> None:
        """End one use."""
        self.users -= 1
        if not self.users:
            self.update_state()

    def set_unsharded(self, value: Tensor | None) -> None:
        if not self.persistent:
            self.model.cache.numel += self.numel * ((value is not None) - (self.unsharded is not None))
        self.unsharded = value
        self.as_plain().data = self.empty if value is None else value
        self.update_state()

    def reshard(self) -> None:
        """Free the unsharded value, unless it is in use."""
        if self.handle is not None:
            self.handle.wait()
        if self.unsharded is not None and not self.users:
            self.set_unsharded(None)

    def write(self, value: Tensor) -> None:
        """Make `value`, which all ranks agree on, the weight's value for good."""
        self.as_plain().data = value
        if self.model.optimizer is not None:
            self.model.optimizer.update_master(self.param, value)
        partitions.partition(self.param, updated=True)
        self.shard_version = version_of(partitions.shard_of(self.param))
        self.set_unsharded(value)

    def hand_back(self) -> None:
        self.users = 0
        self.update_state()
        self.reshard()
        del self.as_plain().zero3_shim_param
        if self.gradient_hook is not None:
            self.gradient_hook.remove()


class AllGatherHandle:
    """One collective, begun on every rank and waited for when its result is needed."""

    @torch.inference_mode(False)  # what `generate()` unshards may later be trained with
    @torch.no_grad()
    def __init__(self, params: list[ShardedParam]) -> None:
        self._params = params
        self._stream = _copy_stream() if partitions.is_offloaded(params[0].param) else None
        for sharded in params:
            partitions.set_status(sharded.as_plain(), partitions.NOT_AVAILABLE)
        with profiled("all_gather"), self._on_stream():
            self._work = partitions.start_all_gather([each.param for each in params], params[0].model.quantized)
        # DeepSpeed may already have given a parameter the buffer that is being filled.
        self._buffers = [sharded.param.data for sharded in params]
        for sharded in params:
            sharded.handle = self
            sharded.shard_version = version_of(partitions.shard_of(sharded.param))
            sharded.set_unsharded(sharded.unsharded)

    @torch.inference_mode(False)
    @torch.no_grad()
    def wait(self) -> None:
        for sharded, buffer in zip(self._params, self._buffers, strict=True):
            sharded.handle = None
            sharded.as_plain().data = buffer
            partitions.set_status(sharded.param, partitions.INFLIGHT)
        with profiled("wait_for_all_gather"), self._on_stream():
            self._work.wait()
        if self._stream is not None:
            _hand_to_compute_stream(self._stream, [sharded.param.data for sharded in self._params])
        for sharded in self._params:
            gathered = sharded.param.data.to(sharded.empty.dtype)
            if partitions.needs_partition(sharded.param):
                partitions.partition(sharded.param)
            # A rank that only served keeps what it had: that may be in use.
            sharded.set_unsharded(gathered if sharded.unsharded is None else sharded.unsharded)
        self._params, self._buffers, self._work = [], [], None

    def _on_stream(self) -> Any:
        return contextlib.nullcontext() if self._stream is None else get_accelerator().stream(self._stream)


def start_all_gathers(params: Sequence[ShardedParam]) -> None:
    """Every rank must, whether or not it holds these already."""
    by_kind: dict[object, list[ShardedParam]] = {}
    for sharded in params:
        if sharded.handle is not None:
            sharded.handle.wait()
    for sharded in params:
        by_kind.setdefault(partitions.all_gather_kind(sharded.param), []).append(sharded)
    for alike in by_kind.values():
        handle = AllGatherHandle(alike)
        if partitions.is_on_nvme(alike[0].param):  # its swap buffer is needed for the next
            handle.wait()


def wait_for_unshard(params: Iterable[ShardedParam]) -> None:
    for sharded in params:
        if sharded.handle is not None and sharded.unsharded is None:
            sharded.handle.wait()


def still_sharded(params: Iterable[ShardedParam]) -> list[ShardedParam]:
    return [sharded for sharded in params if sharded.state is ShardedState.SHARDED]


def _copy_stream() -> Any:
    """Copying an offloaded shard blocks the host until its stream is idle, so it gets a stream of its own."""
    if context.copy_stream is None:
        context.copy_stream = get_accelerator().Stream()
    return context.copy_stream


def _hand_to_compute_stream(stream: Any, tensors: Iterable[Tensor]) -> None:
    current = get_accelerator().current_stream()
    current.wait_stream(stream)
    for tensor in tensors:
        tensor.record_stream(current)
    # Memory that two streams used is free only once the device catches up, so the host must not run far ahead.
    context.copy_events.append(get_accelerator().Event())
    context.copy_events[-1].record()
    if len(context.copy_events) > 2:
        context.copy_events.popleft().synchronize()
