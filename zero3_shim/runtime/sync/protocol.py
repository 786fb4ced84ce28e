"""The rank protocol, which keeps collectives paired when ranks take different paths. See docs/internals.md."""

import contextlib
import enum
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from zero3_shim.runtime.context import context
from zero3_shim.runtime.observe import logger, profiled
from zero3_shim.runtime.sync.store import RoundStore
from zero3_shim.runtime.sync.watchdog import RanksDiverged, Watchdog

ON_DEMAND = "on demand"  # a task outside any pass: it says nothing of what follows, so it begins no schedule


class Level(enum.IntEnum):
    """What a rank can ask for. A round grants the lowest, so ranks that wait higher up serve those below."""

    TASK = 0
    END_OF_FORWARD = 1
    SAVE = 2
    END_OF_SAVE = 3
    REDUCE = 4
    TOGETHER = 5


class Request(NamedTuple):
    level: Level
    order: int = 0  # among tasks, the lowest goes first: ranks that are behind catch up
    name: str = ""
    detail: Any = None  # as JSON reads it back

    @property
    def may_end_pass(self) -> bool:
        return self.name == "last" if self.level == Level.REDUCE else self.level != Level.TASK


class Post(NamedTuple):
    """What a rank sends in a round."""

    request: Any
    foreign: int  # how many collectives the user's code has begun
    regular: bool  # so far in this pass, all ranks asked alike and the user's code ran no collective
    digest: int  # of the weights that it has unsharded, at the end of a pass
    can_replay: bool  # the pass that this request begins


class Worker(Protocol):
    def perform(self, name: str, detail: Any) -> None: ...
    def reduce(self, ids: list[int]) -> None: ...
    def digest(self) -> int: ...
    def reshard_all(self) -> None: ...


@dataclass
class Schedule:
    rounds: list[Request] = field(default_factory=list)
    repeats: int = 0
    repeats_needed: int = 2

    def record(self, rounds: list[Request], regular: bool) -> None:
        if regular and rounds == self.rounds:
            self.repeats += 1
            return
        if self.repeats >= self.repeats_needed:
            self.repeats_needed *= 8  # a broken schedule costs a whole pass of waiting
        self.rounds, self.repeats = rounds, int(regular)


class Coordinator:
    def __init__(self, worker: Worker, session: int) -> None:
        self.group = dist.group.WORLD
        self.store = RoundStore(session) if dist.get_world_size() > 1 else None
        self.schedules: dict[str, Schedule] = {}  # by the first request of their pass
        self._worker, self._pid = worker, os.getpid()
        self._watchdog = Watchdog(self.store) if self.store else None
        self._guarded, self._closed = True, False
        self._foreign = 0
        self._begin_pass()

    def ask(self, name: str, detail: Any, order: int = 0, timed: bool = False) -> None:
        """Take part in one round, which may grant another rank's task instead."""
        self._round(Request(Level.TASK, order, name, detail), timed)

    def reduce(self, ids: list[int], last: bool) -> bool:
        """Wait until these gradients are reduced. True if every rank has finished its backward pass."""
        granted = self._serve_until(Request(Level.REDUCE, 0, "last" if last else "", ids))
        return all(request.name == "last" for request in granted)

    def meet(self, level: Level, name: str = "", detail: Any = None, timed: bool = False) -> list[Any]:
        """Serve the other ranks until none is behind this one. Returns the details of those that met here."""
        return [request.detail for request in self._serve_until(Request(level, 0, name, detail), timed)]

    @contextlib.contextmanager
    def guarded(self, enabled: bool) -> Iterator["Coordinator"]:
        """Unguarded, every request is granted at once, with no messages."""
        before, self._guarded = self._guarded, enabled
        try:
            yield self
        finally:
            self._guarded = before

    def own_collectives(self) -> Any:
        """A context for collectives that all ranks have just agreed on."""
        return self._watchdog.own_collectives() if self._watchdog else contextlib.nullcontext()

    @property
    def usable(self) -> bool:
        alarmed = self._watchdog is not None and self._watchdog.alarm is not None
        return not (self._closed or alarmed) and os.getpid() == self._pid and self.group is dist.group.WORLD

    def barrier(self) -> None:
        if self.store is None or self._watchdog is None:
            return
        # Under `main_process_first()`, some ranks reach the barrier before they reach `patch`.
        if self.store.exchanges or self.store.all_present(str(self._watchdog.backends.collectives_started())):
            self.meet(Level.TOGETHER, "a barrier")

    def close(self) -> None:
        """Serve a last save or evaluation on another rank, and stop."""
        try:
            self.meet(Level.TOGETHER, "the end of the program")
        except RanksDiverged:
            if self._watchdog and not self._watchdog.rank_has_gone():  # here, leaving first is no fault
                raise
        finally:
            self.stop()

    def stop(self) -> None:
        self._closed = True
        if self._watchdog and os.getpid() == self._pid:
            self._watchdog.stop()

    def _begin_pass(self) -> None:
        self._rounds: list[Request] = []
        self._regular = True
        self._recording: Schedule | None = None
        self._replay: deque[Request] = deque()
        self._models_in_replay: list[object] = []

    def _serve_until(self, request: Request, timed: bool = False) -> list[Request]:
        while True:
            granted = self._round(request, timed)
            if granted[0].level == request.level:
                return granted

    def _round(self, request: Request, timed: bool) -> list[Request]:
        """Returns the requests that were granted."""
        if self._watchdog is None or not self._guarded:
            return self._grant([request])
        foreign = self._watchdog.enter_round(request.name if request.level == Level.TOGETHER else "", timed)
        if self._rounds and foreign != self._foreign:
            self._regular = False
        self._foreign = foreign
        if self._replay:
            recorded = self._replay.popleft()
            self._regular &= recorded == request
            self._rounds.append(recorded)
            return self._grant([recorded])
        posts = self._exchange(request)
        granted = self._grant([post.request for post in posts])
        if granted[0].name == ON_DEMAND and not self._rounds:
            self._begin_pass()
            return granted
        self._rounds.append(granted[0])
        if all(each.may_end_pass for each in granted):
            self._end_pass(posts)
        elif len(self._rounds) == 1 and self._regular:
            self._recording = self.schedules.setdefault(repr(request), Schedule())
            if all(post.can_replay for post in posts):
                self._replay.extend(self._recording.rounds[1:-1])
        return granted

    def _exchange(self, request: Request) -> list[Post]:
        """The ranks' distinct posts, with the lowest request first."""
        assert self.store and self._watchdog
        digest = self._worker.digest() if request.may_end_pass else 0
        post = Post(request, self._foreign, self._regular, digest, not self._rounds and self._can_replay(request))
        try:
            with profiled("wait_for_ranks"):
                received = self.store.exchange(post)
        except RuntimeError as error:
            raise self._watchdog.lost_contact(error) from error
        posts = [Post(Request(Level(level), *rest), *others) for (level, *rest), *others in received or ()]
        posts.sort(key=lambda post: (post.request[:3], repr(post.request)))
        logger.debug("round %d: this rank asked for %s; the ranks posted %s", self.store.exchanges, request, posts)
        if len({post.foreign for post in posts}) != 1:
            raise self._watchdog.divergence("ran different numbers of collectives of their own")
        lowest, highest = posts[0].request, posts[-1].request
        if lowest.level == Level.REDUCE and highest.level != Level.REDUCE:
            raise self._watchdog.divergence("ran different numbers of backward passes")
        if lowest.level == Level.TOGETHER and lowest != highest:
            raise self._watchdog.divergence("reached different points that need all of them")
        self._regular = lowest == highest and all(post.regular for post in posts)
        return posts

    def _can_replay(self, request: Request) -> bool:
        """Each rank frees a model, and so forgets its schedules, in its own time; but not while it replays them."""
        if request.name == ON_DEMAND or request.may_end_pass:
            return False
        self._models_in_replay = list(context.models)
        schedule = self.schedules.get(repr(request))
        return schedule is not None and schedule.repeats >= schedule.repeats_needed

    def _grant(self, requests: list[Request]) -> list[Request]:
        lowest = requests[0]
        if lowest.level == Level.TASK:
            with self.own_collectives():
                self._worker.perform(lowest.name, lowest.detail)
            return [lowest]
        granted = [request for request in requests if request.level == lowest.level]
        if lowest.level == Level.REDUCE:
            with self.own_collectives():
                self._worker.reduce(sorted({number for request in granted for number in request.detail}))
        return granted

    def _end_pass(self, posts: list[Post]) -> None:
        if self._recording is not None:
            self._recording.record(self._rounds, self._regular)
        self._begin_pass()
        if len({post.digest for post in posts}) > 1:  # between passes, all ranks must need the same weights
            self._worker.reshard_all()
