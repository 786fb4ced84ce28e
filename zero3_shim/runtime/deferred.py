"""A weight's value, or a view of it, that is gathered only when it is read: `param.data`, `state_dict()[name]`."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only

from zero3_shim.runtime import calls, traffic
from zero3_shim.runtime.weights import Weight

Step = Callable[[Tensor], Tensor]
aten = torch.ops.aten


class _Source:
    """Stands for a storage. Views of one source share a whole value for as long as any of them holds it."""

    def __init__(self, weight: Weight, on_host: bool, steps: tuple[Step, ...], nbytes: int) -> None:
        self.weight, self.on_host, self.steps, self.nbytes = weight, on_host, steps, nbytes
        self.pinned: Tensor | None = None

    def value(self) -> Tensor:
        if self.pinned is not None and self.on_host:
            return self.pinned
        with calls.using([self.weight]):
            whole: Any = self.weight.whole
        whole = whole.cpu() if self.on_host else whole
        for step in self.steps:
            whole = step(whole)
        return whole


_sources: "weakref.WeakValueDictionary[tuple[int, bool], _Source]" = weakref.WeakValueDictionary()


class Deferred(Tensor):
    """Has the real shape and type. Writing to it writes to the weight, as it would on one GPU."""

    _source: _Source
    _layout: Tensor  # a meta tensor with this view's sizes, strides and offset
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(weight: Weight, on_host: bool = False) -> "Deferred":
        """With `on_host` it reads as a CPU tensor and copies are put off too, so it must not outlive a change."""
        layout = torch.empty(weight.param.ds_shape, dtype=weight.empty.dtype, device="meta")
        source = _sources.setdefault((weight.id, on_host), _Source(weight, on_host, (), layout.nbytes))
        source.weight = weight
        return Deferred._over(source, layout)

    @staticmethod
    def _over(source: _Source, layout: Tensor) -> "Deferred":
        device = torch.device("cpu") if source.on_host else source.weight.empty.device
        with torch.inference_mode(False):
            deferred: Any = Tensor._make_wrapper_subclass(
                Deferred, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
            )
        deferred._source, deferred._layout = source, layout
        return deferred

    def for_saving(self) -> Tensor:
        return Deferred.of(self._source.weight, on_host=True) if self.is_whole_of(self._source.weight) else self

    def is_whole_of(self, weight: Weight) -> bool:
        unchanged = self._source.weight is weight and not self._source.steps and self.dtype == weight.empty.dtype
        return unchanged and self.shape == weight.param.ds_shape and self.is_contiguous()

    def value(self, whole: Tensor | None = None) -> Tensor:
        whole = self._source.value() if whole is None else whole
        typed = whole if whole.dtype == self.dtype else whole.view(-1).view(self.dtype)
        return typed.as_strided(self.shape, self.stride(), typed.storage_offset() + self.storage_offset())

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = args[0] if args else None
        alone = isinstance(first, Deferred) and sum(isinstance(x, Tensor) for x in tree_flatten((args, kwargs))[0]) == 1
        # Inference mode passes `to` and `reshape` down whole, and they only may be views.
        if func.is_view and (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if alone and func.is_view:
            layouts = func(args[0]._layout, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda layout: cls._over(args[0]._source, layout), layouts)
        if alone and args[0]._source.on_host and func is aten.clone.default:
            return args[0]._copy_later(kwargs)
        if func._schema.is_mutable:
            return _write(func, args, kwargs)
        return func(*tree_map_only(Deferred, Deferred.value, args), **tree_map_only(Deferred, Deferred.value, kwargs))

    def _copy_later(self, options: dict[str, Any]) -> "Deferred":
        layout, source = self._layout.clone(**options), self._source
        view = Deferred._over(_Source(source.weight, True, (), 0), self._layout)  # holds no pinned value alive
        steps = (*source.steps, lambda whole: view.value(whole).clone(**options))
        return Deferred._over(_Source(source.weight, True, steps, layout.nbytes), layout)

    def data_ptr(self) -> int:
        """The caller will read the memory later, so the value stays until the tensor goes."""
        self._source.pinned = self._source.value()
        return self.value(self._source.pinned).data_ptr()

    def untyped_storage(self) -> Any:
        """Savers ask only for identity and size, to find tied weights and to split files."""
        source = self._source
        return types.SimpleNamespace(
            data_ptr=lambda: id(source), nbytes=lambda: source.nbytes, size=lambda: source.nbytes
        )

    def numpy(self, **options: Any) -> Any:  # type: ignore[override]
        return self.value().clone().numpy(**options)

    def tolist(self) -> Any:
        return self.value().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().to("cpu", copy=True).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.value().clone()

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return f"<partitioned tensor of shape {tuple(self.shape)} and type {self.dtype}, gathered when read>"


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    given = {**{formal.name: value for formal, value in zip(func._schema.arguments, args, strict=False)}, **kwargs}
    written = [given.get(f.name) for f in func._schema.arguments if f.alias_info is not None and f.alias_info.is_write]
    targets = [leaf for leaf in tree_flatten(written)[0] if isinstance(leaf, Deferred)]
    if targets and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"zero3_shim: {func} would reshape a partitioned weight in place; reshape a clone instead")
    wholes = {}
    for target in targets:
        weight = target._source.weight
        if func is aten.copy_.default and target.is_whole_of(weight) and weight.whole is None:
            wholes[weight] = weight.empty.new_empty(target.shape)  # nothing of the old value is needed
        elif weight not in wholes:
            wholes[weight] = target._source.value()

    def read(deferred: Deferred) -> Tensor:
        return deferred.value(wholes.get(deferred._source.weight))

    result = func(*tree_map_only(Deferred, read, args), **tree_map_only(Deferred, read, kwargs))
    if not wholes:
        return result
    traffic.write(list(wholes), list(wholes.values()))
    return None if result is None else written[0] if len(written) == 1 else tuple(written)
