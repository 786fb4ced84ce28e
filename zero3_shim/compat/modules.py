"""What torch and DeepSpeed keep on a module. Its tables are its own: they can be written, and may hold None."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor, nn

Table = Callable[[Any], dict[Any, Any]]

own_parameters: Table = attrgetter("_parameters")
own_buffers: Table = attrgetter("_buffers")
own_children: Table = attrgetter("_modules")
forward_hooks: Table = attrgetter("_forward_hooks")
forward_pre_hooks: Table = attrgetter("_forward_pre_hooks")
non_persistent_names: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")

PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_hooks")
HOOK_OPTIONS = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_with_kwargs", "_forward_hooks_always_called")
CALL = "_call_impl"  # the method that runs the hooks and `forward`
CONVERT = "_apply"  # the method behind `to()`, `half()` and `cuda()`
INTERNALS = "torch.nn.modules.module"  # whose functions convert, save and load a model's tensors
DEEPSPEEDS_FIELDS = {"_external_params", "_original_parameters", "applied_pre_backward_ref_cnt", "_z3_leaf"}


def convert_own_tensors(module: nn.Module, conversion: Callable[[Tensor], Tensor]) -> None:
    holder = nn.Module()
    holder._parameters, holder._buffers = module._parameters, module._buffers
    holder._apply(conversion)


def added_by_deepspeed(name: str, value: Any) -> bool:
    """Whether DeepSpeed put this attribute or hook on a module."""
    from_its_code = str(getattr(value, "__module__", "")).startswith("deepspeed.runtime")
    return from_its_code or name in DEEPSPEEDS_FIELDS or name.startswith("ds_")


def is_partitioned(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "ds_id")


def is_leaf(module: nn.Module) -> bool:
    """Whether DeepSpeed has been told to treat all of the module's weights as one."""
    return bool(vars(module).get("_z3_leaf"))


def partitioned_parameters(model: nn.Module) -> list[nn.Parameter]:
    return list(filter(is_partitioned, model.parameters()))
