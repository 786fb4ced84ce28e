"""What a fix is given, and what it plans."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn


class Moment(enum.Flag):
    PATCH = enum.auto()  # `patch` is called on a model with no engine
    ENGINE_STARTING = enum.auto()  # the engine's whole module is about to be partitioned
    ENGINE_RUNNING = enum.auto()
    BEFORE_ENGINE = PATCH | ENGINE_STARTING
    ANY = PATCH | ENGINE_STARTING | ENGINE_RUNNING


@dataclass(frozen=True)
class Target:
    model: nn.Module
    moment: Moment
    skip: frozenset[str]
    config: Any = None  # the engine's parsed config, as it starts
    engine: Any = None  # once it runs


@dataclass(frozen=True)
class Change:
    """One step of a plan. Making a plan changes nothing, and it lists only what is still to do."""

    target: str  # a dotted name in the model; empty for the whole
    action: str  # what and why, for the report; empty for bookkeeping
    apply: Callable[[], object] = lambda: None
    option: str = ""  # the name to report it under, if it describes an option of the fix
    stands_aside: bool = False


def refusal(target: str, error: Exception) -> Change:
    """For a model that must not be trained as it is."""

    def refuse() -> None:
        raise error

    return Change(target, "", refuse)
