"""What quantised layers keep beside their parameters, and `.to()` on a parent module leaves behind."""

from typing import Any

import torch
from torch import nn

_BITSANDBYTES_WEIGHTS = ("Params4bit", "Int8Params")


def is_quantised(module: nn.Module) -> bool:
    """Whether `module` itself holds packed weights."""
    return any(
        weight is not None and (type(weight).__name__ in _BITSANDBYTES_WEIGHTS or weight.element_size() == 1)
        for weight in module._parameters.values()
    ) or hasattr(module, "qweight")


def bring_quantisation_state(module: Any, device: torch.device) -> None:
    """Finish the move of a bitsandbytes layer whose weight is now on `device`."""
    weight = module._parameters.get("weight")
    if type(weight).__name__ == "Params4bit" and weight.quant_state is not None:
        if device.type != "cpu" and getattr(weight.quant_state, "packing_format_for_cpu", False):
            _unpack(weight)
        weight.quant_state.to(device)
    elif type(weight).__name__ == "Int8Params":
        for holder in (weight, module.state):
            if holder.CB is not None:
                holder.CB = weight.data
            if holder.SCB is not None:
                holder.SCB = holder.SCB.to(device)


def _unpack(weight: Any) -> None:
    """Inference on an AVX-512 CPU reorders the weight, and `.to()` carries that order to kernels that misread it."""
    from bitsandbytes.functional import _convert_weight_packed_for_cpu_inverse

    weight.quant_state.to("cpu")
    data, weight.quant_state = _convert_weight_packed_for_cpu_inverse(weight.data.cpu(), weight.quant_state)
    if weight.quant_state.absmax.dim() == 2:  # the inverse restores the order of nested scales only
        weight.quant_state.absmax = weight.quant_state.absmax.T.flatten().float()
    weight.data = data.to(weight.device)
