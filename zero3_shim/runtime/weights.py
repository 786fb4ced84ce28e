"""A partitioned parameter's whole value on this rank: fetching it, holding it and dropping it."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import Tensor

from zero3_shim.upstream import partitions
from zero3_shim.upstream.partitions import IN_FLIGHT, PARTITIONED, WHOLE

if TYPE_CHECKING:
    from zero3_shim.runtime.cache import Cache

_FIELD = "_zero3_shim_weight"
by_id: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


def weight_of(param: Any) -> "Weight | None":
    return getattr(param, _FIELD, None)


@functools.cache
@torch.inference_mode(False)
def _nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class Group:
    def __init__(self, cache: "Cache", index: int) -> None:
        self.cache, self.index = cache, index
        self.weights: list[Weight] = []
        self.size = 0


class Weight:
    def __init__(self, param: Any, group: Group, placeholder: type) -> None:
        self.param, self.group, self.cache = param, group, group.cache
        self.id, self.size, self.persistent = param.ds_id, param.ds_numel, bool(param.ds_persist)
        self.plain, self.placeholder = type(param), placeholder
        self.empty = _nothing(param.dtype, group.cache.device)
        self.whole: Tensor | None = None
        self.flight: Flight | None = None
        self.users = 0
        self.held = False  # by DeepSpeed's GatheredParameters or all_gather()
        self.shard_version = self.version = 0
        self.gradient_hook: Any = None
        if param.ds_status == WHOLE:
            partitions.release(param)
        partitions.forget_second_shard(param)
        param.data = self.empty
        setattr(param, _FIELD, self)
        by_id[self.id] = self
        self.hide()

    @property
    def missing(self) -> bool:
        return self.whole is None and self.flight is None

    def show(self) -> None:
        self.param.__class__ = self.plain
        self.param.ds_status = WHOLE
        if self.users == 1:
            self.version = self.param._version

    def hide(self) -> None:
        self.param.ds_status = PARTITIONED
        self.param.__class__ = self.placeholder

    def settle(self, whole: Tensor | None) -> None:
        """Make `whole` the cached value, and the parameter's data."""
        if not self.persistent:
            self.cache.size += self.size * ((whole is not None) - (self.whole is not None))
        self.whole = whole
        self.param.__class__ = self.plain
        self.param.data = self.empty if whole is None else whole
        self.show() if self.users and whole is not None else self.hide()

    def drop(self) -> None:
        if self.flight is not None:
            self.flight.land()
        if self.whole is not None and not self.users:
            self.settle(None)

    def store(self, whole: Tensor) -> None:
        """Make `whole`, which all ranks agree on, the weight's value for good."""
        self.param.__class__ = self.plain
        self.param.data = whole
        if self.cache.optimizer is not None:
            self.cache.optimizer.follow_write(self.param, whole)
        partitions.release(self.param, updated=True)
        self.shard_version = self.param.ds_tensor._version
        self.settle(whole)

    def abandon(self) -> None:
        """Hand the parameter back to DeepSpeed."""
        self.users = 0
        self.drop()
        self.param.__class__ = self.plain
        delattr(self.param, _FIELD)
        if self.gradient_hook is not None:
            self.gradient_hook.remove()


class Flight:
    """One collective, begun on every rank and waited for when its result is needed."""

    @torch.inference_mode(False)  # what `generate()` fetches may later be trained with
    @torch.no_grad()
    def __init__(self, weights: list[Weight]) -> None:
        self._weights = weights
        self._stream = _copy_stream() if partitions.is_offloaded(weights[0].param) else None
        for weight in weights:
            weight.param.__class__ = weight.plain
            weight.param.ds_status = PARTITIONED
        with self._on_stream():
            self._handle = partitions.start_gather([w.param for w in weights], weights[0].cache.quantized)
        # DeepSpeed may already have given a parameter the buffer that is being filled.
        self._buffers = [weight.param.data for weight in weights]
        for weight in weights:
            weight.flight, weight.shard_version = self, weight.param.ds_tensor._version
            weight.settle(weight.whole)

    @torch.inference_mode(False)
    @torch.no_grad()
    def land(self) -> None:
        for weight, buffer in zip(self._weights, self._buffers, strict=True):
            weight.param.__class__ = weight.plain
            weight.param.data, weight.param.ds_status, weight.flight = buffer, IN_FLIGHT, None
        with self._on_stream():
            self._handle.wait()
        if self._stream is not None:
            _hand_over(self._stream, (weight.param.data for weight in self._weights))
        for weight in self._weights:
            whole = weight.param.data.to(weight.empty.dtype)
            if partitions.needs_release(weight.param):
                partitions.release(weight.param)
            # A rank that only served keeps what it had: that may be in use.
            weight.settle(whole if weight.whole is None else weight.whole)
        self._weights, self._buffers, self._handle = [], [], None

    def _on_stream(self) -> Any:
        return contextlib.nullcontext() if self._stream is None else get_accelerator().stream(self._stream)


def start_fetch(weights: Sequence[Weight]) -> None:
    """Begin to gather `weights`. Every rank must, whether or not it holds them already."""
    kinds: dict[object, list[Weight]] = {}
    for weight in weights:
        if weight.flight is not None:
            weight.flight.land()
    for weight in weights:
        kinds.setdefault(partitions.gather_kind(weight.param), []).append(weight)
    for alike in kinds.values():
        flight = Flight(alike)
        if partitions.is_on_nvme(alike[0].param):  # its swap buffer is needed for the next
            flight.land()


def wait_for(weights: Iterable[Weight]) -> None:
    for weight in weights:
        if weight.whole is None and weight.flight is not None:
            weight.flight.land()


_streams: list[Any] = []
_handovers: deque[Any] = deque()


def _copy_stream() -> Any:
    """Copying an offloaded shard blocks the host until its stream is idle, so it gets a stream of its own."""
    if not _streams:
        _streams.append(get_accelerator().Stream())
    return _streams[0]


def _hand_over(stream: Any, tensors: Iterable[Tensor]) -> None:
    current = get_accelerator().current_stream()
    current.wait_stream(stream)
    for tensor in tensors:
        tensor.record_stream(current)
    # Memory that two streams used is free only once the device catches up, so the host must not run far ahead.
    _handovers.append(get_accelerator().Event())
    _handovers[-1].record()
    if len(_handovers) > 2:
        _handovers.popleft().synchronize()
