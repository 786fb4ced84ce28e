"""Makes a script that is right on one GPU right under DeepSpeed ZeRO-3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zero3_shim.patching import from_pretrained as from_pretrained
    from zero3_shim.patching import patch as patch
    from zero3_shim.patching import report as report
    from zero3_shim.runtime.gathered import gathered as gathered
    from zero3_shim.runtime.sync.watchdog import RanksDiverged as RanksDiverged

# Imported on first use: the validator must answer without the seconds that torch takes to import.
_HOMES = {
    "patch": "zero3_shim.patching",
    "report": "zero3_shim.patching",
    "from_pretrained": "zero3_shim.patching",
    "gathered": "zero3_shim.runtime.gathered",
    "RanksDiverged": "zero3_shim.runtime.sync.watchdog",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
