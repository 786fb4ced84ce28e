"""The fixes, by the names that `patch(model, skip=...)` takes, in the order that they are applied."""

from zero3_shim.fixes import (
    config_check,
    copying,
    device_map,
    exact_state,
    gathering,
    generation,
    loading,
    placement,
    rank_guard,
    reduce_bucket,
    saving,
    weight_cache,
    weight_dtype,
)
from zero3_shim.fixes.change import Plan

FIXES: dict[str, Plan] = {
    "loading": loading.plan,
    "config_check": config_check.plan,
    "placement": placement.plan,
    "device_map": device_map.plan,
    "exact_state": exact_state.plan,
    "gathering": gathering.plan,
    "rank_guard": rank_guard.plan,
    "weight_cache": weight_cache.plan,
    "generation": generation.plan,
    "saving": saving.plan,
    "copying": copying.plan,
}
START_FIXES: dict[str, Plan] = {
    "config_check": config_check.plan_start,
    "exact_state": exact_state.plan_start,
    "weight_dtype": weight_dtype.plan_start,
    "reduce_bucket": reduce_bucket.plan_start,
    "saving": saving.plan_start,
}
