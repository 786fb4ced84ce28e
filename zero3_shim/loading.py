"""`from_pretrained`: loads a model under ZeRO-3 as it would be loaded on one GPU, and checks the result."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import nn

from zero3_shim.patching import patch
from zero3_shim.upstream.load_checkpoint import Reader, holds, read_lazily, sources
from zero3_shim.upstream.load_hooks import DTYPE_ARGUMENT, Quantized, ordinary_loader, zero3_config
from zero3_shim.upstream.load_shards import Shards, from_every_rank, whole_shape


def from_pretrained(cls: Any, name: Any, *args: Any, **kwargs: Any) -> Any:
    """`cls.from_pretrained(name, ...)`, partitioned weight by weight, checked against the checkpoint, and patched.

    Call it on every rank, after TrainingArguments (or accelerate) has announced the ZeRO-3 config. Without one it is
    the stock load followed by `patch`.
    """
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(f"zero3_shim.from_pretrained takes a model class, such as AutoModelForCausalLM, not {cls!r}")
    ds_config = zero3_config()
    loaded = None
    if ds_config is not None and kwargs.get("device_map") is None:  # transformers refuses the two together
        try:
            loaded = _load_partitioned(functools.partial(cls.from_pretrained, name, *args), kwargs, ds_config)
        except Quantized:
            loaded = None
    if loaded is None:
        loaded = cls.from_pretrained(name, *args, **kwargs)
    patch(loaded[0] if isinstance(loaded, tuple) else loaded)
    return loaded


def _load_partitioned(load: Any, kwargs: Mapping[str, Any], ds_config: Mapping[str, Any]) -> Any:
    shards = Shards(ds_config)
    options = {key: value for key, value in kwargs.items() if key not in ("dtype", "torch_dtype")}
    given = {key: functools.partial(lambda v: v, value) for key, value in (kwargs.get("state_dict") or {}).items()}
    with ordinary_loader(shards) as files:
        # The engine's type wins over the caller's, as it does under zero.Init.
        loaded = load(**options, **{DTYPE_ARGUMENT: shards.dtype})
    model = loaded[0] if isinstance(loaded, tuple) else loaded
    if not isinstance(model, nn.Module):
        raise TypeError(f"zero3_shim.from_pretrained loads models, and this class gave a {type(model).__name__}")
    found = sources(model, given or read_lazily(files))
    shards.finish(model, missing=model.state_dict(keep_vars=True).keys() - {name for name, _, _ in found})
    _verify(model, shards, found)
    return loaded


def _verify(model: nn.Module, shards: Shards, found: list[tuple[str, Any, list[Reader]]]) -> None:
    """Each rank compares its own shards, and all raise together."""
    if not shards.ranks_read_the_same():
        raise RuntimeError(
            f"zero3_shim: the ranks read different weights for {type(model).__name__}. Check that every node has the "
            "same copy of the checkpoint, and pin `revision` for a model from the hub."
        )
    # A converted weight has no tensor of its own in the checkpoint: it must still be what the conversion gave.
    wrong = {name: id(param) in shards.overwritten for name, param in model.named_parameters()}
    for name, tensor, readers in found:
        # The loader has already reported, or refused, a tensor of another shape.
        alike = [saved for saved in (read() for read in readers) if saved.shape == whole_shape(tensor)]
        wrong[name] = bool(alike) and not any(holds(tensor, saved) for saved in alike)
    names = sorted(wrong)
    by_rank = from_every_rank(bytes(wrong[name] for name in names))
    if differing := [name for name, *flags in zip(names, *by_rank, strict=True) if any(flags)]:
        listed = ", ".join(differing[:5]) + f" and {len(differing) - 5} more" * (len(differing) > 5)
        raise RuntimeError(
            f"zero3_shim: after loading, {type(model).__name__} differs from its checkpoint in {listed}. Neither a "
            "weight conversion, tying nor rounding explains it: the loader skipped these, or the model's own code "
            "changed them. If that is intended, load with the class's own from_pretrained and call zero3_shim.patch."
        )
