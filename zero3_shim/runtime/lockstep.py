"""Keeps the ranks' collectives paired when they take different paths.

ZeRO-3 pairs collectives by order alone. Here each one is preceded by a round, in which the ranks say what they need.
All then do the same thing: a rank that has no use for a weight still sends its shard, and one that has no gradient
sends zeros. A rank that has finished a pass keeps serving until the others have too.

A pass that ran alike on all ranks twice becomes a script, and is replayed with no messages. A rank that departs from
the script serves it to its end, and then asks for what it needs.
"""

import atexit
import contextlib
import functools
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from zero3_shim.runtime.board import Board
from zero3_shim.runtime.watchdog import RanksDiverged, Watchdog
from zero3_shim.upstream import groups

# What a rank can ask for. The lowest present is dealt with, so those that wait higher up serve the ones below.
TASK, END_OF_FORWARD, SAVE, END_OF_SAVE, REDUCE, TOGETHER = range(6)
LOOSE = "loose"  # a task outside any pass: it says nothing of what follows, so it begins no script


class Request(NamedTuple):
    level: int
    order: int = 0  # among tasks, the lowest goes first: ranks that are behind catch up
    name: str = ""
    detail: Any = None  # as JSON reads it back


class Worker(Protocol):
    def perform(self, name: str, detail: Any) -> None: ...
    def reduce(self, ids: list[int]) -> None: ...
    def digest(self) -> int: ...
    def forget(self) -> None: ...


@dataclass
class _History:
    rounds: list[Request] = field(default_factory=list)
    repeats: int = 0
    needed: int = 2


class Lockstep:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.group, self._pid = groups.world(), os.getpid()
        self._board = Board() if dist.get_world_size() > 1 else None
        self._watchdog = Watchdog(self._board) if self._board else None
        self.guarded = True
        self._histories: dict[str, _History] = {}
        self._script: deque[Request] = deque()
        self._trace: list[Request] = []
        self._history: _History | None = None
        self._regular = True  # so far in this pass, all ranks asked alike and ran no collective of their own
        self._foreign = 0
        self._closed = False
        atexit.register(self._at_exit)
        _serve_in("barrier", self.barrier, self)
        _serve_in("destroy_process_group", self.close, self)

    def ask(self, name: str, detail: Any, order: int = 0, patient: bool = True) -> bool:
        """Take part in one round. True if the task that all ranks then did was this one."""
        request = Request(TASK, order, name, detail)
        return self._round(request, patient)[0][2:] == request[2:]

    def reduce(self, ids: list[int], last: bool) -> bool:
        """Wait until these gradients are reduced. True if every rank has finished its backward pass."""
        while (dealt := self._round(Request(REDUCE, 0, "last" * last, ids)))[0].level != REDUCE:
            pass
        return all(request.name == "last" for request in dealt)

    def meet(self, level: int, name: str = "", detail: Any = None, patient: bool = True) -> list[Any]:
        """Serve the other ranks until none is behind this one. Returns the details of those that met here."""
        while (dealt := self._round(Request(level, 0, name, detail), patient))[0].level != level:
            pass
        return [request.detail for request in dealt]

    @contextlib.contextmanager
    def own_collectives(self) -> Iterator[None]:
        """For collectives that all ranks have just agreed on."""
        with self._watchdog.own_collectives() if self._watchdog else contextlib.nullcontext():
            yield

    @property
    def usable(self) -> bool:
        alarmed = self._watchdog is not None and self._watchdog.alarm is not None
        return not (self._closed or alarmed) and os.getpid() == self._pid and self.group is groups.world()

    def barrier(self) -> None:
        # Under `main_process_first()`, some ranks reach the barrier before they reach `patch`.
        if self._board and (self._board.exchanges or self._board.all_present(str(groups.collectives_started()))):
            self.meet(TOGETHER, "a barrier")

    def close(self) -> None:
        """Serve a last save or evaluation on another rank."""
        try:
            self.meet(TOGETHER, "the end of the program")
        except RanksDiverged:
            if self._watchdog and not self._watchdog.rank_has_gone():  # here, leaving first is no fault
                raise
        finally:
            self._closed = True
            if self._watchdog:
                self._watchdog.stop()

    def _at_exit(self) -> None:
        if self.usable and not hasattr(sys, "last_value"):
            self.close()
        elif self._watchdog and os.getpid() == self._pid:
            self._watchdog.stop()

    def _round(self, request: Request, patient: bool = True) -> list[Request]:
        """The requests that this round dealt with."""
        if self._watchdog is None or not self.guarded:
            return self._deal_with([request])
        foreign = self._watchdog.enter_round(request.name if request.level == TOGETHER else "", patient)
        self._regular &= foreign == self._foreign or not self._trace
        self._foreign = foreign
        if self._script:
            requests, same_caches = [self._script.popleft()], True
            self._regular &= requests[0] == request
        else:
            requests, same_caches = self._exchange(request, foreign)
        dealt = self._deal_with(requests)
        if dealt[0].name == LOOSE and not self._trace:
            self._regular = True
            return dealt
        self._trace.append(dealt[0])
        if all(map(_may_end_pass, dealt)):
            self._end_pass()
            if not same_caches:  # between passes, all ranks must need the same weights
                self._worker.forget()
        elif len(self._trace) == 1 and self._regular:
            self._history = self._histories.setdefault(repr(request), _History())
            if self._history.repeats >= self._history.needed:
                self._script.extend(self._history.rounds[1:-1])
        return dealt

    def _exchange(self, request: Request, foreign: int) -> tuple[list[Request], bool]:
        assert self._board and self._watchdog
        digest = self._worker.digest() if _may_end_pass(request) else 0
        try:
            posts = self._board.exchange([request, foreign, self._regular, digest])
        except RuntimeError as error:
            raise self._watchdog.lost_contact(error) from error
        if posts is None or len({post[1] for post in posts}) > 1:
            raise self._watchdog.divergence("ran different numbers of collectives of their own")
        requests = sorted((Request(*post[0]) for post in posts), key=lambda r: (r.level, r.order, r.name, repr(r)))
        self._regular = all(post[2] for post in posts) and requests[0] == requests[-1]
        if requests[0].level == REDUCE and requests[-1].level != REDUCE:
            raise self._watchdog.divergence("ran different numbers of backward passes")
        if requests[0].level == TOGETHER and requests[0] != requests[-1]:
            raise self._watchdog.divergence("reached different points that need all of them")
        return requests, len({post[3] for post in posts}) == 1

    def _deal_with(self, requests: list[Request]) -> list[Request]:
        first = requests[0]
        dealt = [first] if first.level == TASK else [request for request in requests if request.level == first.level]
        if first.level == TASK:
            with self.own_collectives():
                self._worker.perform(first.name, first.detail)
        elif first.level == REDUCE:
            with self.own_collectives():
                self._worker.reduce(sorted({number for request in dealt for number in request.detail}))
        return dealt

    def _end_pass(self) -> None:
        if (history := self._history) is not None:
            repeated = self._regular and history.rounds == self._trace
            if not repeated and history.repeats >= history.needed:
                history.needed *= 8  # a broken script costs a whole pass of waiting
            history.rounds, history.repeats = self._trace, history.repeats + 1 if repeated else int(self._regular)
        self._trace, self._history, self._regular = [], None, True


def _may_end_pass(request: Request) -> bool:
    return request.level != TASK and (request.level != REDUCE or request.name == "last")


def _serve_in(function: str, serve: Callable[[], None], lockstep: Lockstep) -> None:
    """`if rank == 0: save(); barrier()` works only if the waiting ranks hand over their shards."""
    stock = getattr(dist, function)

    @functools.wraps(stock)
    def serving(group: Any = None, *args: Any, **kwargs: Any) -> Any:
        blocks = not (kwargs.get("async_op") or args[:1] == (True,))
        everyone = group in (None, lockstep.group) or function == "barrier"
        if lockstep.usable and blocks and everyone and dist.get_world_size(group) == dist.get_world_size():
            serve()
        return stock(group, *args, **kwargs)

    setattr(dist, function, serving)
