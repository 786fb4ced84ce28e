"""Ends a job whose ranks can no longer meet, with an error on each that says where they all were.

Time alone proves nothing, since a rank may only be slow. The proof is a count: one rank has begun a collective of its
own that another passed without running, on its way to a point that needs them all.
"""

import contextlib
import ctypes
import json
import os
import socket
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
from torch import nn

from zero3_shim.compat import groups
from zero3_shim.nodes.processes import is_alive
from zero3_shim.runtime.context import context
from zero3_shim.runtime.sync.messages import Level
from zero3_shim.runtime.sync.store import ALARM, result_key

if TYPE_CHECKING:
    from zero3_shim.runtime.sync.protocol import Coordinator

TICK = 1.0
_PLUMBING = ("torch", "deepspeed", "accelerate", "zero3_shim", "contextlib", "threading")
_REMEDY = (
    "Ranks may run different modules, but each must call backward, step, zero_grad, a write to a weight and any "
    "collective of its own (all_reduce, gather, broadcast) equally often and in the same order. Move such a call "
    "out of the branch that only some ranks take."
)
_SEE_ITS_OUTPUT = "The cause is in that rank's output."


class RanksDiverged(RuntimeError):
    """The ranks took paths that cannot be reconciled. No optimizer step has used the result."""


class Watchdog:
    def __init__(self, coordinator: "Coordinator") -> None:
        self.alarm: str | None = None
        self.rank_has_gone = False
        self.thread = threading.get_ident()  # that made the last request
        self._ranks, self._store, self._rank = coordinator, coordinator.store, coordinator.store.rank
        self._connection = self._store.connect()
        self._raising = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._connection.set(f"process/{self._rank}", json.dumps([_pid_space(), os.getpid()]))
        self._watcher = threading.Thread(target=self._watch, name="zero3_shim watchdog", daemon=True)
        self._watcher.start()

    def enter_round(self) -> None:
        if self.alarm is not None:
            raise self.divergence("")
        self.thread = threading.get_ident()

    def divergence(self, cause: str, remedy: bool = True) -> RanksDiverged:
        self._raising.set()
        message = self._sound(cause, remedy)
        with contextlib.suppress(RuntimeError):
            self._connection.set(f"told/{self._rank}", "1")
            # Ending now would give the others a broken connection for an error.
            self._store.wait_for(self._connection, "told", 2 * TICK)
        return RanksDiverged(message)

    def lost_contact(self, error: Exception) -> RanksDiverged:
        self._raising.set()
        self.rank_has_gone = True
        self.alarm = self.alarm or (
            f"zero3_shim: rank {self._rank}, {self._position()}, needs the other ranks and lost contact with them "
            f"({str(error).splitlines()[0]}). One has ended, or stayed away past the process group's timeout; see its "
            "output."
        )
        return RanksDiverged(self.alarm)

    def report_stray(self, rounds: int, foreign: int) -> None:
        """This rank has begun a collective, and no stand-in can take its part in the rounds after `rounds`."""
        self._connection.set("stray", json.dumps([self._rank, rounds, foreign]))

    def report_exit(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._connection.set("exited", str(self._rank))

    def report_failure(self, error: Exception) -> None:
        with contextlib.suppress(RuntimeError):
            cause = f"rank {self._rank} could not send its shards to a rank that acts alone ({error!r})"
            self._connection.compare_set("alarm", "", json.dumps([cause, "Make that call on every rank."]))

    def stop(self) -> None:
        self._stopped.set()
        self._watcher.join(TICK)  # a thread that is inside the store when Python shuts down aborts the process

    def _watch(self) -> None:
        previous = None
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):  # the store or the group has gone
            while not self._stopped.wait(TICK):
                state = self._ranks.rounds, self._ranks.counter.read()[0]
                if state != previous:
                    previous = state
                elif self._connection.check(["alarm"]):
                    return self._interrupt(self._sound(""))
                elif cause := self._stray_rank() or self._blocked_in_other_group():
                    return self._interrupt(self._sound(cause))
                elif cause := self._ended_rank():
                    return self._interrupt(self._sound(cause, remedy=False))

    def _stray_rank(self) -> str | None:
        """What was published was true once, and the test holds for stale values too."""
        if self._connection.check(["stray"]):
            rank, rounds, foreign = json.loads(self._connection.get("stray"))
            ranks = self._ranks
            may_be_served = self._store.waiting and not ranks.request.needs_everyone and rounds == ranks.rounds - 1
            if rounds < ranks.rounds and foreign > ranks.foreign and not may_be_served:
                return f"rank {rank} began a collective that rank {self._rank} did not"
        return None

    def _blocked_in_other_group(self) -> str | None:
        """Only the main thread counts: a background thread uses a group of its own in its own time."""
        backends = self._ranks.counter.backends
        if call := groups.blocking_call(sys._current_frames().get(threading.main_thread().ident or 0)):
            point_to_point, group = call
            if not point_to_point and not backends.is_ordered(group):
                name = groups.group_name(group)
                self._connection.set(f"blocked/{name}", json.dumps([self._rank, backends.started_by_group()[name]]))
        elif self._store.waiting and self._ranks.request.needs_everyone:
            for name, started in backends.started_by_group().items():
                if self._connection.check([f"blocked/{name}"]):
                    rank, theirs = json.loads(self._connection.get(f"blocked/{name}"))
                    if theirs > started:
                        return f"rank {rank} began a collective that rank {self._rank} did not"
        return None

    def _ended_rank(self) -> str | None:
        if not self._store.waiting:
            return None
        if self._connection.check(["exited"]):
            return f"rank {self._connection.get('exited').decode()} has ended with an error"
        for rank, (space, pid) in self._read("process").items():
            if space == _pid_space() and not is_alive(pid):
                return f"rank {rank} has ended while rank {self._rank} still needs it"
        return None

    def _read(self, topic: str) -> dict[int, Any]:
        keys = {rank: f"{topic}/{rank}" for rank in range(self._store.world_size)}
        if not self._connection.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._connection.check([key])}
        values = self._connection.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}

    def _sound(self, cause: str, remedy: bool = True) -> str:
        """Tell every rank, and put their positions together. The first cause wins."""
        with self._lock:
            if self.alarm is None:
                places, advice = {self._rank: self._position()}, _REMEDY if remedy else _SEE_ITS_OUTPUT
                with contextlib.suppress(RuntimeError):
                    cause, advice = json.loads(self._connection.compare_set("alarm", "", json.dumps([cause, advice])))
                    self._connection.set(f"place/{self._rank}", json.dumps(places[self._rank]))
                    self._store.wait_for(self._connection, "place", 6 * TICK if advice == _REMEDY else 2 * TICK)
                    places = self._read("place")
                self.rank_has_gone = advice == _SEE_ITS_OUTPUT
                self.alarm = "\n".join([f"zero3_shim: {cause}.", *_by_place(places, self._store.world_size), advice])
            return self.alarm

    def _interrupt(self, message: str) -> None:
        """The main thread is blocked or busy: get the error to it, or failing that end the process."""
        if self._store.waiting:
            with contextlib.suppress(RuntimeError):
                self._connection.set(result_key(self._store.exchanges), ALARM)
        if self._raising.wait(TICK):
            return

        def deliver(error: RanksDiverged) -> None:
            self._raising.set()
            RanksDiverged.__init__(error, message)

        kind = type(RanksDiverged.__name__, (RanksDiverged,), {"__init__": deliver})  # the call takes only a class
        main_thread = ctypes.c_ulong(threading.main_thread().ident or 0)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(main_thread, ctypes.py_object(kind))
        with contextlib.suppress(RuntimeError):
            self._connection.set(f"told/{self._rank}", "1")
        self._ranks.counter.backends.abort()
        if not self._raising.wait(10 * TICK):
            print(f"{RanksDiverged.__name__}: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _position(self) -> str:
        """Where this rank is: the module, the operation, and the line of the user's code."""
        current = sys._current_frames()
        threads = [each for each in dict.fromkeys([self.thread, threading.main_thread().ident]) if each in current]
        frames = [frame for thread in threads for frame, _ in traceback.walk_stack(current[thread])]
        in_round = any(frame.f_globals.get("__package__") == __package__ for frame in frames)
        parts = []
        for owner in (frame.f_locals.get("self") for frame in frames):
            if isinstance(owner, nn.Module) and owner in context.module_names:
                parts.append(f"in {context.module_names[owner] or 'the model'} ({type(owner).__name__})")
                break
        if collective := [frame for frame in frames if frame.f_code.co_filename.endswith("distributed_c10d.py")]:
            parts.append(f"in {collective[-1].f_code.co_name}()")
        elif any(frame.f_code.co_name == "backward" for frame in frames):
            parts.append("in backward")
        elif in_round and self._ranks.request.level == Level.TOGETHER:
            parts.append(f"at {self._ranks.request.name}")
        elif in_round and self._ranks.request.needs_everyone:
            parts.append("writing to a partitioned weight")
        for frame in frames:
            if str(frame.f_globals.get("__name__")).split(".")[0] not in _PLUMBING:
                parts.append(f"at {frame.f_code.co_filename}:{frame.f_lineno}")
                break
        return ", ".join(parts) or "at an unknown place"


def _by_place(places: dict[int, str], world_size: int) -> list[str]:
    ranks: dict[str, list[str]] = {}
    for rank in range(world_size):
        ranks.setdefault(f"was {places[rank]}" if rank in places else "did not answer", []).append(str(rank))
    return [f"  rank {', '.join(numbers)} {place}" for place, numbers in ranks.items()]


def _pid_space() -> str:
    """Two processes with the same value can look each other up by process id."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace.readlink() if namespace.exists() else ''}"
