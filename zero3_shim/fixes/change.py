"""What a fix plans."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Change:
    """One step of a fix. `target` is a dotted name in the model, empty for the whole; `action` says what and why."""

    target: str
    action: str
    apply: Callable[[], object]


# A plan changes nothing, and lists only what is still to do. It is made when `patch` is called, and for the engine's
# whole module just before and just after a ZeRO-3 engine starts. The second argument is the engine once it has started.
# A start plan is made once, as the engine starts, and its second argument is the engine's parsed config.
Plan = Callable[[nn.Module, Any], Iterable[Change]]
