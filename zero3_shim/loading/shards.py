"""Keeps a model's parameters partitioned while code that knows nothing of ZeRO-3 builds and loads it."""

import contextlib
import ctypes
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import deepspeed
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from zero3_shim.compat import partitions, pretrained
from zero3_shim.compat.modules import is_partitioned
from zero3_shim.compat.tensors import operation_name, tree_flatten, without_overrides

# Attributes and functions that a stand-in answers as the whole weight would.
_NEEDS_NO_VALUES = frozenset({
    "shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "dtype", "is_floating_point", "is_complex",
    "element_size", "device", "is_meta", "is_cuda", "layout", "requires_grad", "requires_grad_", "is_leaf", "grad",
    "grad_fn", "__hash__", "empty_like", "zeros_like", "ones_like",
})  # fmt: skip
_TRIM_BYTES = 32 << 20


class Shards(TorchFunctionMode):
    """While this is entered, a partitioned parameter looks like a CPU tensor of its full shape.

    It is a stand-in that takes no memory. The first operation on its values gathers it, and `release` partitions it
    again. Gathering is a collective, which is safe because every rank runs the same loader on the same checkpoint.
    """

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__()
        self._init = deepspeed.zero.Init(config_dict_or_path=config)
        if self._init.mem_efficient_linear:
            partitions.use_zero3_linear(self._init)  # torch's would keep every gathered weight until backward
        self.dtype: torch.dtype = self._init.dtype
        self.loaded: set[int] = set()  # ids of the parameters that the loader gave a value
        self.overwritten: set[int] = set()  # and of those that something changed afterwards
        self._params: dict[int, Any] = {}
        self._gathered: dict[int, torch.Tensor | None] = {}  # with a copy of the value, if it was a loaded one
        self._samples = hashlib.sha256()
        self._paused = False
        self._bytes_since_trim = 0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._paused and operation_name(func)[0] not in _NEEDS_NO_VALUES:
            for value in tree_flatten((args, kwargs))[0]:
                if id(value) in self._params and id(value) not in self._gathered:
                    self._gather(value)
        return func(*args, **kwargs or {})

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Operations see the stand-ins."""
        was_paused, self._paused = self._paused, True
        try:
            with without_overrides():
                yield
        finally:
            self._paused = was_paused

    def partition(self, params: Iterable[nn.Parameter]) -> None:
        """Take over parameters that are still whole."""
        with self.paused():
            for param in params:
                if id(param) not in self._params and not param.is_meta:
                    if is_partitioned(param):  # old DeepSpeed leaves some constructors wrapped after a zero.Init
                        param.all_gather()  # type: ignore[attr-defined]
                    self._store(param, param.data)

    def adopt_built(self, model: nn.Module) -> None:
        self.release()
        self.partition(model.parameters(recurse=False))
        with self.paused():
            partitions.keep_listed_in_fp32(self._init, model)

    def load(self, slot: nn.Parameter | None, value: nn.Parameter) -> nn.Parameter:
        """Partition `value`, which the loader put in the place of `slot`. Returns the parameter to keep there."""
        # A second value for one parameter unties it, as it does without ZeRO-3.
        param = value if slot is None or id(slot) in self.loaded else slot
        with self.paused():
            if hasattr(value, pretrained.LOADED_MARK):
                setattr(param, pretrained.LOADED_MARK, getattr(value, pretrained.LOADED_MARK))
            param.requires_grad_(value.requires_grad)
            self._store_loaded(param, value.data)
        return param

    def release(self, loading: bool = False, restore_loaded: bool = False) -> None:
        """Partition what was gathered. Writes last, except with `restore_loaded` to values from the checkpoint."""
        with self.paused():
            for key, before in list(self._gathered.items()):
                param = self._params[key]
                if loading:
                    self._store_loaded(param, param.data)
                elif before is not None and (restore_loaded or same_values(before, param.data)):
                    self._store(param, before)
                else:
                    if before is not None:
                        self.overwritten.add(key)
                    self._store(param, self._from_rank_0(param.data))

    def finish(self, model: nn.Module, missing: Iterable[str]) -> None:
        """Leave `model` as zero.Init would have. Call it after leaving the context."""
        self.release()
        for param in model.parameters():
            if id(param) not in self._params:
                self._store(param, self._from_rank_0(param.data))
        kept = {id(param) for param in model.parameters()}
        for key, param in self._params.items():
            param.data = torch.empty(0, dtype=partitions.stored_dtype(param), device=self._init.local_device)
            if key not in kept:  # replaced by tying; a reference cycle would keep its shard
                partitions.set_shard(param, None)
        missing = set(missing)
        for name, buffer in model.named_buffers():
            if not buffer.is_meta:
                data = buffer.data
                buffer.data = self._from_rank_0(data) if name in missing else data.to(self._init.local_device)

    def ranks_read_the_same(self) -> bool:
        """Each rank cuts its shard from its own copy of the checkpoint, so a stale copy would go unnoticed."""
        return len(set(from_every_rank(self._samples.digest()))) == 1

    def _gather(self, param: Any) -> None:
        param.all_gather()
        param.data = param.data.cpu()  # where the loader keeps everything else, and draws its random numbers
        self._gathered[id(param)] = param.data.clone() if id(param) in self.loaded else None

    def _from_rank_0(self, value: torch.Tensor) -> torch.Tensor:
        value = value.to(self._init.local_device).contiguous()
        torch.distributed.broadcast(value.view(-1).view(torch.uint8), 0)
        return value

    def _store_loaded(self, param: Any, value: torch.Tensor) -> None:
        flat = value.reshape(-1)
        self._samples.update(repr(flat[:: max(len(flat) // 16, 1)].tolist()).encode())
        self._store(param, value)
        self.loaded.add(id(param))

    def _store(self, param: Any, value: torch.Tensor) -> None:
        """Copies this rank's part of `value` alone, with no collective."""
        known = id(param) in self._params
        if known and partitions.is_on_nvme(param) and id(param) not in self._gathered:
            param.all_gather()  # swaps the shard in
        new_dtype = self.dtype if value.is_floating_point() else value.dtype
        dtype = partitions.stored_dtype(param) if known else new_dtype
        param.data = value.to(dtype)
        if not known or partitions.whole_shape(param) != value.shape:
            partitions.register(self._init, param)
        partitions.set_status(param, partitions.AVAILABLE)
        with torch.no_grad():
            param.partition(has_been_updated=True)
        param.data = torch.zeros((), dtype=dtype).expand(value.shape)
        self._params[id(param)] = param
        self._gathered.pop(id(param), None)
        self._bytes_since_trim += value.numel() * value.element_size()
        if self._bytes_since_trim > _TRIM_BYTES:
            # glibc keeps freed weights resident between small allocations, and they can add up to the whole model.
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            self._bytes_since_trim = 0


def same_values(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Like `torch.equal`, but NaN equals NaN."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    return torch.equal(first, second) or bool(((first == second) | (first.isnan() & second.isnan())).all())


def from_every_rank(value: object) -> list[Any]:
    everyone = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(everyone, value)
    return everyone
