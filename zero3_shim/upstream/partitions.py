"""What DeepSpeed keeps on a partitioned parameter, and how it gathers and writes one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.zero import linear, partition_parameters
from deepspeed.runtime.zero.partition_parameters import Init, ZeroParamStatus
from torch import nn

WHOLE, PARTITIONED, IN_FLIGHT = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE, ZeroParamStatus.INFLIGHT

_stock_gather, _stock_partition = Init._all_gather, Init._partition


def knows_placeholders(module: str) -> bool:
    """Whether code in `module` handles a partitioned parameter as it is, and must not set off a gather."""
    if module == "torch.autograd.graph":  # DeepSpeed has it take a view of every weight, to find its graph node
        return True
    return module.startswith("deepspeed.") and module != linear.__name__


def route_linear(takes_native: Callable[[Any], bool]) -> None:
    """`zero.Init` swaps `F.linear` for a slower one in Python, whose graph does not keep a gathered weight alive."""
    if (frugal := nn.functional.linear) is linear.zero3_linear_wrap:

        def routed(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
            return (torch._C._nn.linear if takes_native(weight) else frugal)(input, weight, bias)

        nn.functional.linear = routed


def is_partitioned(param: torch.Tensor) -> bool:
    return hasattr(param, "ds_id")


def has_partitions(model: nn.Module) -> bool:
    return any(map(is_partitioned, model.parameters()))


def compute_device() -> torch.device:
    return torch.device(get_accelerator().current_device_name())


def partitioned_so_far() -> int:
    return Init.param_id


def inside_zero_init() -> bool:
    return bool(partition_parameters.zero_init_context)


def span_all_ranks(params: Sequence[Any]) -> bool:
    size = torch.distributed.get_world_size
    return all(size(group) == size() for group in {param.ds_process_group for param in params})


def is_on_nvme(param: Any) -> bool:
    return param.ds_tensor.final_location == "nvme"


def is_offloaded(param: Any) -> bool:
    return not get_accelerator().on_accelerator(param.ds_tensor) and compute_device().type != "cpu"


def is_quantized(param: Any) -> bool:
    return hasattr(param.ds_tensor, getattr(partition_parameters, "QUANT_SCALE_ATTR", "ds_quant_scale"))


def gather_kind(param: Any) -> object:
    """Parameters of one kind can share a collective. NVMe has few buffers, so its parameters go one by one."""
    if is_on_nvme(param):
        return param.ds_id
    shard, second = param.ds_tensor, getattr(param, "ds_secondary_tensor", None)
    return shard.dtype, shard.is_cpu, second is None, is_quantized(param)


def start_gather(params: Sequence[Any], quantize: bool) -> Any:
    """Begin one collective for `params`, which are of one kind. The result has `wait()`."""
    options = {"quantize": True} if quantize or is_quantized(params[0]) else {}
    return params[0].all_gather_coalesced(params, **options)


def needs_release(param: Any) -> bool:
    """Whether partitioning does more than drop the data: it frees an NVMe buffer, or fills hpZ's second shard."""
    return is_on_nvme(param) or getattr(param, "ds_zero_param_process_group", None) is not None


def release(param: Any, updated: bool = False) -> None:
    """Partition a whole parameter as stock DeepSpeed does, first copying its data to the shard if `updated`."""
    if updated and is_on_nvme(param):
        param.ds_status = PARTITIONED
        _partitioner(param)._ensure_availability_of_partitioned_params([param])
    if updated:
        forget_second_shard(param)
    param.ds_status = WHOLE
    _stock_partition(_partitioner(param), [param], has_been_updated=updated)


def forget_second_shard(param: Any) -> None:
    """Older releases leave hpZ's copy as it was when a weight is written, even by loading a checkpoint."""
    if getattr(param, "ds_secondary_tensor", None) is not None:
        param.ds_secondary_tensor = None


def read_ahead(params: Sequence[Any]) -> list[Any]:
    """Start reading NVMe shards into the swap buffers, leaving one free. Returns those that were started."""
    waiting = [param for param in params if param.ds_tensor.status.name == "NOT_AVAILABLE"]
    started = waiting[: max(waiting[0].nvme_swapper.available_swap_in_buffers() - 1, 0)] if waiting else []
    if started:
        started[0].nvme_swapper.swap_in(started, async_op=True)
    return started


def cancel_read_ahead(params: Sequence[Any]) -> None:
    if held := [param for param in params if param.ds_tensor.status.name != "NOT_AVAILABLE"]:
        held[0].nvme_swapper.synchronize_reads()
        held[0].nvme_swapper.remove_partition_and_release_buffers(held)


def own_shard(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """This rank's part of `whole`, without padding."""
    size = param.partition_numel()
    return whole.flatten()[torch.distributed.get_rank(param.ds_process_group) * size :][:size]


def partition_like(model_param: Any, param: nn.Parameter) -> None:
    """Partition `param`, from rank 0's values, with the settings of `model_param`."""
    model_param.convert_to_zero_parameters([param])


def cast(param: Any, dtype: torch.dtype) -> None:
    param.data = param.data.to(dtype)
    if is_partitioned(param):
        param.ds_tensor.data = param.ds_tensor.data.to(dtype)


def stored_dtype(param: Any) -> torch.dtype:
    return param.ds_tensor.dtype if is_partitioned(param) else param.dtype


def _partitioner(param: Any) -> Any:
    """The `zero.Init` that partitioned `param`, which only its closures remember."""
    return param.partition.__closure__[param.partition.__code__.co_freevars.index("self")].cell_contents


@functools.cache
def intercept(gather: Callable[[list[Any]], list[Any]], partition: Callable[[list[Any], bool], list[Any]]) -> None:
    """Offer every `GatheredParameters`, `all_gather()` and `partition()` to these first; each returns what it left."""

    def _all_gather(init: Any, param_list: Any, async_op: bool = False, hierarchy: Any = None) -> Any:
        rest = gather(list(param_list))
        return _stock_gather(init, rest, async_op, hierarchy) if rest else [] if async_op else None

    def _partition(
        init: Any, param_list: Any, force: bool = False, has_been_updated: bool = False, **more: Any
    ) -> None:
        _stock_partition(init, partition(list(param_list), has_been_updated), force, has_been_updated, **more)

    Init._all_gather, Init._partition = _all_gather, _partition
