"""What a partitioned parameter is while no module uses it: not empty, but gathered by any operation that needs it."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_map_only

from zero3_shim.runtime import calls, traffic
from zero3_shim.runtime.deferred import Deferred
from zero3_shim.runtime.weights import Weight, weight_of
from zero3_shim.upstream import partitions
from zero3_shim.upstream.tensors import MODULE_INTERNALS, without_subclasses

_NEEDS_NO_VALUE = frozenset(
    "element_size is_floating_point is_complex is_signed is_pinned is_shared is_inference get_device requires_grad_ "
    "register_hook register_post_accumulate_grad_hook retain_grad storage untyped_storage storage_offset data_ptr "
    "record_stream new new_empty new_zeros new_ones new_full new_tensor _is_view _has_compatible_shallow_copy_type "
    "__hash__ __dir__ __delete__ __setstate__".split()
)
_ABOUT_SHAPE = frozenset("shape ndim size dim ndimension stride is_contiguous __len__".split())
_VALUE_PROPERTIES = frozenset("data T mT H mH real imag".split())
_CONVERSIONS = frozenset("to cpu cuda xpu float half bfloat16 double type".split())
_stock_behaviour = False


@contextlib.contextmanager
def as_empty_tensors() -> Iterator[None]:
    """DeepSpeed's own checkpoints hold the placeholders as they are."""
    global _stock_behaviour
    before, _stock_behaviour = _stock_behaviour, True
    try:
        yield
    finally:
        _stock_behaviour = before


class Placeholder(nn.Parameter):
    """`numel()` is 0, since that is how libraries recognise a partitioned weight; `shape` is the real one."""

    def numel(self) -> int:
        return self.ds_numel if _weight(self).persistent and not _stock_behaviour else 0  # type: ignore[attr-defined]

    nelement = numel

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        access = name if name in ("__get__", "__set__") else ""
        if access:
            name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        needs_value = name in _VALUE_PROPERTIES or name in _ABOUT_SHAPE if access else name not in _NEEDS_NO_VALUE
        caller = sys._getframe(1).f_globals.get("__name__", "") if needs_value else ""
        converting = caller == MODULE_INTERNALS and (name in _CONVERSIONS or access == "__set__")
        if not needs_value or _stock_behaviour or converting or partitions.knows_placeholders(caller):
            with without_subclasses():
                return _convert(func, args, kwargs) if converting and not access else func(*args, **kwargs)
        if access == "__set__":
            return _assign(*args)
        if name in ("data", "detach"):
            return Deferred.of(_weight(args[0]))
        placeholders = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Placeholder)]
        trained = [param for param in placeholders if param.requires_grad]
        for param in trained if name not in _ABOUT_SHAPE else ():
            _show_when_gradient_arrives(_weight(param))
        if trained and torch.is_grad_enabled() and name not in _ABOUT_SHAPE and not _is_initialiser(func):
            with calls.using([_weight(param) for param in placeholders]) as outputs:
                outputs.append(func(*args, **kwargs))
            return outputs[0]
        stand_ins = {id(param): Deferred.of(_weight(param)) for param in placeholders}
        args, kwargs = tree_map_only(Placeholder, lambda param: stand_ins[id(param)], (args, kwargs))
        result = func(*args, **kwargs)
        return next((param for param in placeholders if result is stand_ins[id(param)]), result)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """A copy that is partitioned too: a reference model must not cost a whole model's memory."""
        copy = nn.Parameter(Deferred.of(_weight(self)).value().clone(), self.requires_grad)
        partitions.partition_like(self, copy)
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = Deferred.of(_weight(self)).value().to("cpu", copy=True)
        return nn.Parameter(whole, self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{Deferred.of(_weight(self))!r}"


@functools.cache
def placeholder_for(plain: type) -> type:
    return Placeholder if plain is nn.Parameter else type(plain.__name__, (Placeholder, plain), {})


def _weight(param: Tensor) -> Weight:
    weight = weight_of(param)
    assert weight is not None
    return weight


def _is_initialiser(func: Callable[..., Any]) -> bool:
    """They turn gradients off for themselves."""
    return getattr(func, "__module__", "") == "torch.nn.init"


def _assign(param: Tensor, value: Tensor) -> None:
    weight = _weight(param)
    if value is not param and not (isinstance(value, Deferred) and value.is_whole_of(weight)):
        traffic.write([weight], [value.detach().clone()])


def _convert(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`model.to(...)` may change the type that a weight is gathered in. Its place is for DeepSpeed to choose."""
    weight = _weight(args[0])
    dtype = func(weight.empty, *args[1:], **kwargs).dtype
    if dtype != weight.empty.dtype:
        weight.drop()
        weight.empty = weight.empty.to(dtype)
        weight.settle(None)
    return args[0]


def _show_when_gradient_arrives(weight: Weight) -> None:
    """A custom autograd function takes a weight unseen, and storing its gradient needs the weight's shape."""

    def show(gradient: Tensor) -> None:
        if not weight.users:
            calls.enter([weight])
            calls.leave(None)

    if weight.gradient_hook is None:
        weight.gradient_hook = weight.param.register_hook(show)
