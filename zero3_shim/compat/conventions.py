"""Which engines the runtime knows, and the private names and conventions of DeepSpeed that it relies on."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import deepspeed
import torch.distributed as dist
from deepspeed.runtime.zero import parameter_offload
from deepspeed.runtime.zero.partition_parameters import Init
from packaging.version import Version

from zero3_shim.compat import engines, partitions, sites, stage3

NEWEST_TESTED = Version("0.20.4")
# Subclasses are not known: Reflow's and SuperOffload's optimizers, for two, update shards during backward.
_KNOWN_CLASSES = {
    "deepspeed.runtime.engine.DeepSpeedEngine",
    "deepspeed.runtime.zero.stage3.DeepSpeedZeroOptimizer_Stage3",
    "deepspeed.runtime.zero.parameter_offload.DeepSpeedZeRoOffload",
}


def unknown_setup(params: Sequence[Any], engine: Any) -> str | None:
    """Why the runtime must leave these partitioned parameters, and their engine if any, to DeepSpeed."""
    if feature := engine is not None and _own_scheduler(engine):
        return f"{feature} is in use"
    is_newer = Version(deepspeed.__version__).release > NEWEST_TESTED.release
    if difference := is_newer and next(_differences(params, engine), None):
        return f"DeepSpeed {deepspeed.__version__} differs from the tested releases: {difference}"
    return None if partitions.span_all_ranks(params) else "model parallelism is in use"


def _own_scheduler(engine: Any) -> str | None:
    for kind in (type(engine), type(engine.optimizer)):
        if f"{kind.__module__}.{kind.__name__}" not in _KNOWN_CLASSES:
            return kind.__name__
    # These three work inside the known classes.
    written = engines.as_written(engines.config_of(engine))
    if written.get("compile", {}).get("deepcompile"):
        return "DeepCompile"
    if written.get("zero_optimization", {}).get("zenflow") is not None:
        return "ZenFlow"
    return "model or expert parallelism" if engine.mp_world_size > 1 or engine.has_moe_layers else None


def _differences(params: Sequence[Any], engine: Any) -> Iterator[str]:
    """Only the first is read, so each check may rely on those before it."""
    param = params[0]
    yield from _missing(parameter_offload, "ZeROOrderedDict _inject_parameters")
    yield from _missing(Init, "param_id _all_gather _partition _ensure_availability_of_partitioned_params")
    yield from _missing(param, "ds_shape ds_numel ds_tensor ds_status ds_persist ds_process_group partition")
    yield from _missing(param.ds_tensor, "ds_numel final_location status")
    yield from _refuses(param, "all_gather_coalesced", [param])
    yield from _refuses(Init, "_partition", None, [param], has_been_updated=True)
    if "self" not in param.partition.__code__.co_freevars:
        yield "a parameter does not remember its zero.Init"
    if any(p.ds_tensor.ds_numel != -(-p.ds_numel // dist.get_world_size(p.ds_process_group)) for p in params):
        yield "shards are not equal slices of the flat weight"
    yield from _never_calls(Init, "_all_gather", "_partition")
    if engine is None:
        return
    optimizer, offload = engine.optimizer, stage3.offload_of(engine)
    yield from _missing(engine, "module_state_dict load_module_state_dict _zero3_consolidated_16bit_state_dict")
    yield from _missing(offload, "forward_hooks backward_hooks _register_deepspeed_module destroy")
    yield from _refuses(offload, "_remove_module_hooks")
    yield from _refuses(offload, "partition_all_parameters")
    if optimizer is offload:
        return
    yield from _missing(optimizer, "fp16_groups micro_step_id contiguous_gradients reduce_scatter reduce_bucket_size")
    yield from _missing(optimizer, "ipg_buckets _grad_acc_hooks _leaf_module_hooks _fill_missing_grad_partitions")
    yield from _missing(optimizer, "persistent_parameters checkpoint_event_epilogue get_local_fp32_param")
    yield from _refuses(optimizer, "set_local_hp_param", None, param)
    yield from _refuses(optimizer, stage3.FLUSH_BUCKET, param.dtype)
    yield from _refuses(optimizer, sites.GRADIENT_READY.attribute, param)
    yield from _refuses(optimizer, sites.BACKWARD_DONE.attribute)
    yield from _never_calls(type(optimizer), sites.GRADIENT_READY.attribute, sites.BACKWARD_DONE.attribute)
    yield from _never_calls(type(optimizer), "parameter_offload.partition_all_parameters")


def _missing(owner: Any, names: str) -> Iterator[str]:
    return (f"{name} is missing" for name in names.split() if not hasattr(owner, name))


def _refuses(owner: Any, method: str, *args: Any, **kwargs: Any) -> Iterator[str]:
    yield from _missing(owner, method)
    try:
        inspect.signature(getattr(owner, method)).bind(*args, **kwargs)
    except TypeError:
        yield f"{method} takes other arguments"


def _never_calls(kind: type, *methods: str) -> Iterator[str]:
    """The runtime hears of gathers, gradients and steps only if these calls go through the instance."""
    source = inspect.getsource(sys.modules[kind.__module__])
    return (f"{kind.__name__} no longer calls {method}" for method in methods if f"self.{method}(" not in source)
