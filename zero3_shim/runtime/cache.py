"""Which of a model's weights stay whole on this rank, and which to fetch ahead."""

from collections.abc import Iterable, Sequence
from typing import Any

from zero3_shim.runtime.limits import Limits
from zero3_shim.runtime.weights import Group, Weight, start_fetch
from zero3_shim.upstream import partitions
from zero3_shim.upstream.stage3 import Stage3Optimizer


class Cache:
    def __init__(self, limits: Limits, optimizer: Stage3Optimizer | None, quantized: bool) -> None:
        self.limits, self.optimizer, self.quantized = limits, optimizer, quantized
        self.runtime: Any = None
        self.device = partitions.compute_device()
        self.weights: list[Weight] = []
        self.total = 0
        self.size = 0  # elements cached, persistent weights aside
        self.guarded = False
        self.may_borrow = False  # free memory, to gather once for generation and evaluation
        self.roomy: bool | None = None  # whether every rank has been measured to have room for the whole model
        self.roomy_now = False
        self._recent: dict[Group, None] = {}  # least recently used first
        self._ahead: list[Group] = []
        self._loose: list[Weight] = []
        self._reading: list[Weight] = []
        # The order in which groups were first needed, in this pass and in the last one of each direction.
        self._needed: dict[Group, None] = {}
        self._next: dict[bool, dict[Group, Group]] = {False: {}, True: {}}

    @property
    def budget(self) -> int:
        return self.total if self.roomy_now else self.limits.kept

    @property
    def keeps_all(self) -> bool:
        return self.total <= self.limits.kept

    def restart(self) -> None:
        self._needed.clear()
        self._ahead = []

    def wanted_for(self, weights: Sequence[Weight], backward: bool) -> tuple[list[Weight], list[Weight]]:
        """What to fetch now for `weights`, and what to fetch ahead."""
        groups = dict.fromkeys(w.group for w in weights if not w.persistent or w.whole is None)
        now: list[Weight] = []
        later: list[Weight] = []
        for group in groups:
            self._recent.pop(group, None)
            self._recent[group] = None
            if group not in self._needed:
                if self._needed:
                    self._next[backward][next(reversed(self._needed))] = group
                self._needed[group] = None
                self._ahead = self._following(group, backward)
                later = [w for ahead in self._ahead if ahead not in groups for w in ahead.weights if w.missing]
        for group in dict.fromkeys(weight.group for weight in weights if weight.missing):
            now += [weight for weight in group.weights if weight.missing]
        # What was in use when these were fetched ahead could not be dropped then.
        self.trim(max(self.budget, self.limits.working), self._ahead)
        return now, later

    def _following(self, group: Group, backward: bool) -> list[Group]:
        found: list[Group] = []
        size, room = 0, self.limits.live - group.size
        following = self._next[backward].get(group)
        while following is not None and following not in found and size < self.limits.ahead:
            size += following.size
            if size > room or (found and size > self.limits.ahead):
                break
            found.append(following)
            following = self._next[backward].get(following)
        return found

    def fetch(self, weights: Sequence[Weight], loose: bool) -> None:
        """`loose` weights are for use outside a pass, and stay only until the next fetch."""
        for weight in self._loose:
            if not weight.persistent and weight not in weights:
                weight.drop()
        self._loose = [weight for weight in weights if weight.missing] if loose else []
        groups = dict.fromkeys(weight.group for weight in weights)
        if not loose:
            incoming = sum(weight.size for weight in weights if weight.missing and not weight.persistent)
            self.trim(max(self.budget, self.limits.working) - incoming, [*groups, *self._ahead])
        self._recent.update(groups)
        self._stop_reading(weights)
        start_fetch(weights)

    def read_ahead(self, weights: Sequence[Weight]) -> None:
        """NVMe shards are read ahead, rather than gathered ahead: a gather would have to wait for the disk."""
        started = {id(param) for param in partitions.read_ahead([weight.param for weight in weights])}
        self._reading += [weight for weight in weights if id(weight.param) in started]

    def _stop_reading(self, except_for: Sequence[Weight] = ()) -> None:
        if self._reading:
            partitions.cancel_read_ahead([weight.param for weight in self._reading if weight not in except_for])
            self._reading = []

    def trim(self, size: int, keep: Sequence[Group] = ()) -> None:
        for group in list(self._recent) if self.size > size else ():
            if self.size <= size:
                break
            if group not in keep and not any(weight.users and not weight.persistent for weight in group.weights):
                self.drop(weight for weight in group.weights if not weight.persistent)
                del self._recent[group]

    def finish_pass(self, backward_follows: bool = False) -> None:
        """Leave nothing in flight, and no more than may be kept."""
        self._stop_reading()
        for weight in self.weights:
            if weight.flight is not None:
                weight.flight.land()
        self.restart()
        # Backward begins with the group that forward ended with, and stock DeepSpeed keeps that whatever its size.
        last = list(self._recent)[-1:] if backward_follows and self.limits.kept else []
        self.trim(self.budget, last)

    def give_back_room(self) -> None:
        self.roomy, self.roomy_now = None, False
        self.finish_pass()

    def drop(self, weights: Iterable[Weight]) -> None:
        self._stop_reading()
        for weight in weights:
            weight.drop()

    def drop_stale(self) -> None:
        """Code that knows ZeRO-3 may have written to a shard."""
        self.drop([w for w in self.weights if w.whole is not None and w.param.ds_tensor._version != w.shard_version])

    def digest(self) -> int:
        return hash(tuple(weight.id for weight in self.weights if not weight.missing))
