"""Serves code that gathers for itself, through `GatheredParameters` or a parameter's `all_gather()`."""

from typing import Any

from zero3_shim.runtime import calls
from zero3_shim.runtime.weights import Weight, weight_of


def gather(params: list[Any]) -> list[Any]:
    """Returns the parameters that are not the runtime's, as `partition` does."""
    weights = [weight for weight in dict.fromkeys(map(weight_of, params)) if weight and not weight.held]
    if weights:
        calls.show(weights, "", patient=True)
    for weight in weights:
        weight.held = True
    return [param for param in params if weight_of(param) is None]


def partition(params: list[Any], updated: bool) -> list[Any]:
    for weight in filter(None, map(weight_of, params)):
        if updated and weight.users:
            weight.store(weight.param.data)
        let_go(weight)
    return [param for param in params if weight_of(param) is None]


def let_go(weight: Weight) -> None:
    if weight.held:
        weight.held = False
        calls.hide([weight])
        weight.drop()  # DeepSpeed discards a change that was not declared
