"""The fixes, by the names that `patch(model, skip=...)` takes, in the order that they are applied."""

from zero3_shim.fixes import device_map, loading
from zero3_shim.fixes.change import Plan

FIXES: dict[str, Plan] = {
    "loading": loading.plan,
    "device_map": device_map.plan,
}
