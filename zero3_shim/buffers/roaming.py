"""Tensors that keep working with code that expects them somewhere else, or in another precision.

Moving a tensor that a model kept on the CPU must not break the model's own CPU arithmetic with it, such as
`torch.outer(torch.arange(n), self.inv_freq)` or `self.table.numpy()`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from zero3_shim.compat import modules
from zero3_shim.compat.tensors import calling_module, tree_flatten, tree_unflatten, without_subclasses

HALF = (torch.half, torch.bfloat16)
LARGE = 256 * 2**20  # bytes
_NEED_THE_CPU = {"numpy", "__array__"}
_CONVERSIONS = {"to", "cpu", "cuda", "type_as", "__set__"}
_AUGMENTED = {f"__i{op}__" for op in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")}


class Roaming(Tensor):
    """Joins its operands on one device. Results roam too, until they meet an ordinary tensor on an accelerator."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        caller = calling_module()
        with without_subclasses():
            if name in _NEED_THE_CPU:
                return func(args[0].cpu(), *args[1:], **kwargs or {})
            leaves, layout = tree_flatten((args, kwargs or {}))
            operands = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
            writes = name == "__setitem__" or name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
            settled = any(not isinstance(t, Roaming) and not t.is_cpu for t in operands)
            if name not in _CONVERSIONS and len({tensor.device for tensor in operands}) > 1:
                leaves = _on_one_device(leaves, operands, writes)
            result = cls._call(func, leaves, layout, exact=writes or name in _CONVERSIONS)
            if type(result) is not Tensor or writes or result.requires_grad:
                return result
            if caller == modules.INTERNALS and name != "detach":  # `model.half()` never rounded a plain attribute
                return adopt(args[0].to(result.device).detach(), cls)
            if settled or name == "cpu" or (name in _CONVERSIONS and result.device != operands[0].device):
                return result
            origins = {id(o): o for t in operands if isinstance(t, Roaming) and t.is_cpu for o in _origins(t)}
            result.origins = list(origins.values())  # type: ignore[attr-defined]
            return adopt(result, cls)

    @classmethod
    def _call(cls, func: Callable[..., Any], leaves: list[Any], layout: Any, exact: bool) -> Any:
        args, kwargs = tree_unflatten(leaves, layout)
        return func(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """What is saved loads without the shim."""
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return adopt(self.as_subclass(Tensor).clone(), type(self))


class Widened(Roaming):
    """fp32 state in a model that would otherwise hold it in half precision. It does not promote the activations."""

    @classmethod
    def _call(cls, func: Callable[..., Any], leaves: list[Any], layout: Any, exact: bool) -> Any:
        dtypes = {t.dtype for t in leaves if isinstance(t, Tensor) and not isinstance(t, Roaming) and t.dim()}
        half = next((dtype for dtype in HALF if dtype in dtypes), None)
        if exact or half is None or torch.float in dtypes:
            return super()._call(func, leaves, layout, exact)
        try:
            result = super()._call(func, leaves, layout, exact)
        except RuntimeError:  # matrix products refuse mixed types
            narrowed = [leaf.to(half) if isinstance(leaf, Widened) else leaf for leaf in leaves]
            return super()._call(func, narrowed, layout, exact)
        return result.to(half) if isinstance(result, Tensor) and result.dtype == torch.float else result


def adopt(tensor: Tensor, kind: type[Roaming] = Roaming) -> Tensor:
    """Make this very object roam, so that other references to it do too."""
    tensor.__class__ = kind
    return tensor


def _origins(tensor: Tensor) -> list[Tensor]:
    """The stored CPU tensors that `tensor` was computed from."""
    return vars(tensor).get("origins", [tensor])


def _on_one_device(leaves: list[Any], operands: list[Tensor], writes: bool) -> list[Any]:
    elsewhere = [tensor for tensor in operands if not tensor.is_cpu]
    target = operands[0] if writes else next((t for t in elsewhere if not isinstance(t, Roaming)), elsewhere[0])
    device = target.device
    # A stored tensor that is needed on the device moves there for good, to be copied only once. Every device takes a
    # number from the CPU, and a small part of a large table is no reason to move all of it.
    for needed in (tensor for tensor in operands if isinstance(tensor, Roaming) and tensor.is_cpu and tensor.dim()):
        for origin in () if writes else _origins(needed):
            if origin.is_cpu and (origin.nbytes <= LARGE or origin.numel() <= needed.numel()):
                origin.data = origin.data.to(device)
    return [leaf.to(device) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
