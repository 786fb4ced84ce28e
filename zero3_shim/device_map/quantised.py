"""What quantised layers keep beside their parameters, and `.to()` on a parent module leaves behind."""

from typing import Any

import torch
from torch import nn

from zero3_shim.compat.dispatch import unpack_4bit
from zero3_shim.compat.modules import own_parameters

_BITSANDBYTES_WEIGHTS = ("Params4bit", "Int8Params")


def is_quantised(module: nn.Module) -> bool:
    """Whether `module` itself holds packed weights."""
    return any(
        weight is not None and (type(weight).__name__ in _BITSANDBYTES_WEIGHTS or weight.element_size() == 1)
        for weight in own_parameters(module).values()
    ) or hasattr(module, "qweight")


def bring_quantisation_state(module: Any, device: torch.device) -> None:
    """Finish the move of a bitsandbytes layer whose weight is now on `device`."""
    weight: Any = own_parameters(module).get("weight")
    if type(weight).__name__ == "Params4bit" and weight.quant_state is not None:
        if device.type != "cpu" and getattr(weight.quant_state, "packing_format_for_cpu", False):
            unpack_4bit(weight)
        weight.quant_state.to(device)
    elif type(weight).__name__ == "Int8Params":
        for holder in (weight, module.state):
            if holder.CB is not None:
                holder.CB = weight.data
            if holder.SCB is not None:
                holder.SCB = holder.SCB.to(device)
