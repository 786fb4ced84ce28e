"""The points at which the shim meets a running ZeRO-3 engine: its module hooks and its optimizer."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from torch import Tensor, nn

from zero3_shim.upstream import gloo_reduce, partitions

_PRIVATE = "_DeepSpeedZeroOptimizer_Stage3__"
_SMALL_BUCKET = 2**24


def wrap(owner: Any, method: str, around: Callable[..., Any]) -> None:
    """Route this instance's `method(...)` through `around(stock, ...)`."""
    stock = getattr(owner, method)
    setattr(owner, method, functools.wraps(stock)(functools.partial(around, stock)))


def take_over_hooks(engine: Any, partition_all: Callable[[], None]) -> None:
    """Remove the four hooks that DeepSpeed puts on each module, and keep TRL and others from putting them back."""
    offload = getattr(engine.optimizer, "parameter_offload", engine.optimizer)
    offload.partition_all_parameters()
    offload._remove_module_hooks()
    offload.forward_hooks.clear()
    offload.backward_hooks.clear()
    for key, hook in list(engine.module._forward_hooks.items()):
        if is_gathering_hook(hook):  # older releases keep no handle to this one
            del engine.module._forward_hooks[key]
    if hasattr(offload, "param_coordinators"):  # older releases compare the ranks' traces after each backward
        offload.get_param_coordinator(training=True).reset_step = lambda: None
    offload._register_deepspeed_module = offload._register_hooks_recursively = lambda *args, **kwargs: None
    offload.partition_all_parameters = partition_all
    if hasattr(engine.optimizer, "persistent_parameters"):
        engine.optimizer.persistent_parameters = []  # it would gather them one by one after each step


def is_gathering_hook(hook: Any) -> bool:
    return getattr(hook, "__module__", "") in ("deepspeed.runtime.zero.parameter_offload", "deepspeed.utils.nvtx")


def is_deepspeeds(value: Any) -> bool:
    """Whether a module's hook or attribute was put there by DeepSpeed."""
    return str(getattr(value, "__module__", "")).startswith("deepspeed.runtime")


class WatchedParameters(ZeROOrderedDict):
    """A module's `_parameters`. The engine replaces any that is not of its class."""

    on_access: Callable[[Any], None]

    def __getitem__(self, key: str) -> Any:
        param: Any = OrderedDict.__getitem__(self, key)
        if param is not None:
            self.on_access(param)
        return param


def watch_parameters(module: nn.Module, on_access: Callable[[Any], None]) -> None:
    watched = WatchedParameters(module, module._parameters.items())
    watched.on_access = on_access
    vars(module)["_parameters"] = watched


def unwatch_parameters(module: nn.Module) -> None:
    vars(module)["_parameters"] = OrderedDict(module._parameters.items())


class Stage3Optimizer:
    """Feeds gradients to DeepSpeed's own bucket, reduction and offload, in an order chosen by the caller."""

    def __init__(self, optimizer: Any) -> None:
        self.stock = optimizer
        self.retired = False  # a newer engine has the model, and this one's gradient hooks must leave it alone
        self.params = [param for group in optimizer.fp16_groups for param in group]
        self._ids = {param.ds_id for param in self.params}
        self._add = optimizer.reduce_ready_partitions_and_remove_grads
        self._group_argument = (0,) if "i" in inspect.signature(self._add).parameters else ()
        # Older releases overwrite on the first micro-step, add after it, and never clear an unused weight's gradient.
        self._tracks_gradients = hasattr(optimizer, "_fill_missing_grad_partitions")

    @classmethod
    def of(cls, engine: Any) -> "Stage3Optimizer | None":
        return cls(engine.optimizer) if hasattr(engine.optimizer, "fp16_groups") else None

    def divert_gradients(self, collect: Callable[[Any], None], before_epilogue: Callable[[], None]) -> None:
        def ready(param: Any, *group: int) -> None:
            if not self.retired and not getattr(self.stock, "_coalesce_grad_reduction", False):
                collect(param)

        def epilogue(stock: Callable[[], None]) -> None:
            before_epilogue()
            stock()

        self.stock.reduce_ready_partitions_and_remove_grads = ready
        wrap(self.stock, "independent_gradient_partition_epilogue", epilogue)
        # A leaf reduces when its inputs get gradients: before its weights have theirs, if the inputs need none.
        for handle in getattr(self.stock, "_leaf_module_hooks", []):
            handle.remove()
        for params in getattr(self.stock, "leaf_parameters", {}).values():
            for param in (param for param in params if param.requires_grad):
                self.stock._grad_acc_hooks.append(param.register_post_accumulate_grad_hook(ready))

    def reduce(self, params: Sequence[Any], gradients: Iterable[Tensor], again: bool) -> None:
        """Average `gradients` over the ranks, into the shards. `again` if this backward pass already reduced these."""
        stock = self.stock
        saved = stock.micro_step_id, stock.contiguous_gradients
        stock.micro_step_id = max(stock.micro_step_id, again)
        # A reduce-scatter packs the gradients anyway, so a copy in the bucket would only free them a little sooner.
        stock.contiguous_gradients &= not (stock.reduce_scatter and stock.reduce_bucket_size <= _SMALL_BUCKET)
        flush = getattr(stock, _PRIVATE + "reduce_and_partition_ipg_grads")
        with gloo_reduce.in_place_of_deepspeeds(stock.dp_process_group or torch.distributed.group.WORLD):
            for param, gradient in zip(params, gradients, strict=True):
                _set_gradient(param, gradient)
                self._add(param, *self._group_argument)
            for dtype in sorted(stock.ipg_buckets, key=str) if hasattr(stock, "ipg_buckets") else [None]:
                flush() if dtype is None else flush(dtype)
        stock.micro_step_id, stock.contiguous_gradients = saved

    def account_for_unused(self, params: Sequence[Any]) -> None:
        """Give a zero gradient, with no communication, to weights that no rank used in this backward pass."""
        for param in () if self._tracks_gradients else params:
            zeros = torch.zeros(param.partition_numel(), dtype=param.dtype, device=param.device)
            _set_gradient(param, zeros)
            self.stock.partition_grads([param], [zeros])

    def follow_write(self, param: Any, whole: Tensor) -> None:
        """Put a written weight into the fp32 copy, where it changed: the rest keeps its extra precision."""
        if param.ds_id not in self._ids:
            return
        if hasattr(self.stock, "set_local_hp_param"):  # these also reach a copy on NVMe
            master = self.stock.get_local_fp32_param(param)
        else:
            group, offset, size = self.stock.grad_position[self.stock.get_param_id(param)]
            master = self.stock.fp32_partitioned_groups_flat[group].data.narrow(0, offset, size)
        if master is None:
            return
        shard = partitions.own_shard(param, whole).to(master.device)
        part = master.data[: len(shard)]
        part.copy_(torch.where(part.to(shard.dtype) == shard, part, shard.to(part.dtype)))
        if hasattr(self.stock, "set_local_hp_param"):
            self.stock.set_local_hp_param(master, param)


def _set_gradient(param: Any, gradient: Tensor) -> None:
    """torch checks a gradient's shape against the parameter's, which may be empty now."""
    if gradient.shape == param.shape:
        param.grad = gradient
    else:
        param.grad = gradient.new_empty(()).expand(param.shape)
        param.grad.data = gradient
