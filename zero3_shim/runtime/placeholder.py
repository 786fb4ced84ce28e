"""What a sharded parameter is while no module uses it: not empty, but unsharded by any operation that needs it."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zero3_shim.compat import modules, partitions
from zero3_shim.compat.tensors import operation_name, tree_flatten, tree_map_only, without_subclasses
from zero3_shim.runtime import collectives, scheduler
from zero3_shim.runtime.context import context
from zero3_shim.runtime.lazy import LazyTensor
from zero3_shim.runtime.param import ShardedParam

_NEEDS_NO_VALUE = frozenset(
    "element_size is_floating_point is_complex is_signed is_pinned is_shared is_inference get_device requires_grad_ "
    "register_hook register_post_accumulate_grad_hook retain_grad storage untyped_storage storage_offset data_ptr "
    "record_stream new new_empty new_zeros new_ones new_full new_tensor _is_view _has_compatible_shallow_copy_type "
    "__hash__ __dir__ __delete__ __setstate__".split()
)
_ABOUT_SHAPE = frozenset("shape ndim size dim ndimension stride is_contiguous __len__".split())
_WATCHED_PROPERTIES = frozenset("data T mT H mH real imag".split()) | _ABOUT_SHAPE
_CONVERSIONS = frozenset("to cpu cuda xpu float half bfloat16 double type".split())


class Placeholder(nn.Parameter):
    """`numel()` is 0, since that is how libraries recognise a partitioned weight; `shape` is the real one."""

    zero3_shim_param: ShardedParam

    def numel(self) -> int:
        sharded = self.zero3_shim_param
        return sharded.numel if sharded.persistent and not context.placeholders_are_empty else 0

    nelement = numel

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, access = operation_name(func)
        needs_value = name in _WATCHED_PROPERTIES if access else name not in _NEEDS_NO_VALUE
        if not needs_value or context.placeholders_are_empty:
            return _as_it_is(func, args, kwargs)
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if caller == modules.INTERNALS and name in _CONVERSIONS:
            return _convert(func, args, kwargs)
        if partitions.knows_placeholders(caller) or (caller == modules.INTERNALS and access == "__set__"):
            return _as_it_is(func, args, kwargs)
        if access == "__set__":
            return _assign(*args)
        if name in ("data", "detach"):
            return _lazy(args[0])
        return _on_real_values(func, args, kwargs, differentiable=name not in _ABOUT_SHAPE)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        """A copy that is partitioned too: a reference model must not cost a whole model's memory."""
        copy = nn.Parameter(_lazy(self).value().clone(), self.requires_grad)
        self.convert_to_zero_parameters([copy])  # type: ignore[attr-defined]
        return copy

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole = _lazy(self).value().to("cpu", copy=True)
        return nn.Parameter(whole, self.requires_grad).__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter containing:\n{_lazy(self)!r}"


@functools.cache
def placeholder_class(plain: type) -> type:
    return Placeholder if plain is nn.Parameter else type(plain.__name__, (Placeholder, plain), {})


def _lazy(param: Placeholder) -> LazyTensor:
    return LazyTensor.of(param.zero3_shim_param)


def _as_it_is(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    with without_subclasses():
        return func(*args, **kwargs)


def _on_real_values(func: Callable[..., Any], args: Any, kwargs: dict[str, Any], differentiable: bool) -> Any:
    placeholders = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Placeholder)]
    trained = [param for param in placeholders if differentiable and param.requires_grad]
    for param in trained:
        _unshard_when_gradient_arrives(param.zero3_shim_param)
    is_initialiser = getattr(func, "__module__", "") == "torch.nn.init"  # they turn gradients off for themselves
    if trained and torch.is_grad_enabled() and not is_initialiser:
        with scheduler.using([param.zero3_shim_param for param in placeholders]) as outputs:
            outputs.append(func(*args, **kwargs))
        return outputs[0]
    lazies = {id(param): _lazy(param) for param in placeholders}
    args, kwargs = tree_map_only(Placeholder, lambda param: lazies[id(param)], (args, kwargs))
    result = func(*args, **kwargs)
    return next((param for param in placeholders if result is lazies[id(param)]), result)


def _assign(param: Placeholder, value: Tensor) -> None:
    sharded = param.zero3_shim_param
    if value is not param and not (isinstance(value, LazyTensor) and value.is_whole_of(sharded)):
        collectives.write([sharded], [value.detach().clone()])


def _convert(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Tensor:
    """`model.to(...)` may change the type that a weight is gathered in. Its place is for DeepSpeed to choose."""
    sharded = args[0].zero3_shim_param
    dtype = func(sharded.empty, *args[1:], **kwargs).dtype
    if dtype != sharded.empty.dtype:
        sharded.reshard()
        sharded.empty = sharded.empty.to(dtype)
        sharded.set_unsharded(None)
    return args[0]


def _unshard_when_gradient_arrives(sharded: ShardedParam) -> None:
    """A custom autograd function takes a weight unseen, and storing its gradient needs the weight's shape."""

    def unshard(gradient: Tensor) -> None:
        if not sharded.users:
            scheduler.pre_forward([sharded])
            scheduler.post_forward(None)

    if sharded.gradient_hook is None:
        sharded.gradient_hook = sharded.param.register_hook(unshard)
