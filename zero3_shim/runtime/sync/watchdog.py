"""Ends a job whose ranks can no longer meet, with an error on each that says where they all were.

Time alone proves nothing, since a rank may only be slow. The proof is a count: one rank has begun a collective of its
own that another, already waiting in a later round, passed without running.
"""

import contextlib
import ctypes
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from zero3_shim.compat.groups import WorldBackends
from zero3_shim.nodes.processes import is_alive
from zero3_shim.runtime.context import context
from zero3_shim.runtime.sync.store import ALARM, RoundStore, result_key

TICK = 1.0
LONE_REQUEST_SECONDS = 100
_PLUMBING = ("torch", "deepspeed", "accelerate", "zero3_shim", "contextlib", "threading")
_LOST, _ENDED = "lost contact with them", "has ended while"
_REMEDY = (
    "Ranks may run different modules, but each must call backward, step and any collective of its own (all_reduce, "
    "gather, broadcast) equally often and in the same order. Move such a call out of the branch that only some ranks "
    "take, or call torch.distributed.barrier() before it, where waiting ranks serve the others."
)


class RanksDiverged(RuntimeError):
    """The ranks took paths that cannot be reconciled. No optimizer step has used the result."""


class Watchdog:
    def __init__(self, store: RoundStore) -> None:
        self._store, self._connection, self._rank = store, store.connect(), store.rank
        self.backends = WorldBackends()
        self._own, self._working = 0, False
        self._entered = (0, 0)  # rounds entered, and foreign collectives begun before the last of them
        self._label, self._timed, self._thread = "", False, threading.get_ident()
        self._raising = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self.alarm: str | None = None
        self._connection.set(f"process/{store.rank}", json.dumps([_pid_space(), os.getpid()]))
        self._watcher = threading.Thread(target=self._watch, name="zero3_shim watchdog", daemon=True)
        self._watcher.start()

    def enter_round(self, label: str, timed: bool) -> int:
        if self.alarm is not None:
            raise self.divergence("")
        self._entered = (self._entered[0] + 1, self.backends.collectives_started() - self._own)
        self._label, self._timed, self._thread = label, timed, threading.get_ident()
        return self._entered[1]

    @contextlib.contextmanager
    def own_collectives(self) -> Iterator[None]:
        self._working, before = True, self.backends.collectives_started()
        try:
            yield
        finally:
            self._own += self.backends.collectives_started() - before
            self._working = False

    def divergence(self, cause: str) -> RanksDiverged:
        self._raising.set()
        message = self._sound(f"the ranks {cause}")
        with contextlib.suppress(RuntimeError):
            self._connection.set(f"told/{self._rank}", "1")
            # Ending now would give the others a broken connection for an error.
            self._store.wait_for(self._connection, "told", 2 * TICK)
        return RanksDiverged(message)

    def lost_contact(self, error: Exception) -> RanksDiverged:
        self._raising.set()
        self.alarm = self.alarm or (
            f"zero3_shim: rank {self._rank}, {self._position()}, needs the other ranks and {_LOST} "
            f"({str(error).splitlines()[0]}). One has ended, or stayed away past the process group's timeout; see its "
            "output. If only this rank was meant to get here, make the call on every rank."
        )
        return RanksDiverged(self.alarm)

    def rank_has_gone(self) -> bool:
        return self.alarm is not None and (_LOST in self.alarm or _ENDED in self.alarm)

    def stop(self) -> None:
        self._stopped.set()
        self._watcher.join(TICK)  # a thread that is inside the store when Python shuts down aborts the process

    def _watch(self) -> None:
        previous, still_since = None, time.monotonic()
        with contextlib.suppress(RuntimeError, ValueError, AttributeError):  # the store or the group has gone
            while not self._stopped.wait(TICK):
                state = self._state()
                if state != previous:
                    previous, still_since = state, time.monotonic()
                    continue
                cause = "see below" if self._connection.check(["alarm"]) else self._diagnose(state, still_since)
                if cause:
                    return self._interrupt(cause)

    def _state(self) -> list[int]:
        entered, own, working = self._entered, self._own, self._working
        foreign = self.backends.collectives_started() - own
        if working or self._working or own != self._own:  # the count may include the runtime's own
            foreign = entered[1]
        return [*entered, foreign]

    def _diagnose(self, state: list[int], still_since: float) -> str | None:
        """Each published state was true once, and the test holds for stale ones too."""
        self._connection.set(f"state/{self._rank}", json.dumps(state))
        rounds, foreign, _ = state
        states = self._read("state")
        for rank, (their_rounds, _, their_foreign) in states.items():
            if their_rounds < rounds and their_foreign > foreign:
                return f"rank {rank} began a collective that rank {self._rank} did not"
        if not self._store.waiting:
            return None
        for rank, (space, pid) in self._read("process").items():
            if space == _pid_space() and not is_alive(pid):
                return f"rank {rank} {_ENDED} rank {self._rank} still needs it"
        alone = all(other[0] < rounds for rank, other in states.items() if rank != self._rank)
        if self._timed and self._rank == 0 and alone and time.monotonic() - still_since > LONE_REQUEST_SECONDS:
            return (
                f"rank 0 alone has waited {LONE_REQUEST_SECONDS} s for whole weights, and each rank holds a part of "
                "them. Save or read weights on every rank, not under `if rank == 0`"
            )
        return None

    def _read(self, topic: str) -> dict[int, Any]:
        keys = {rank: f"{topic}/{rank}" for rank in range(self._store.world_size)}
        if not self._connection.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._connection.check([key])}
        values = self._connection.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}

    def _sound(self, cause: str) -> str:
        """Tell every rank, and put their positions together. The first cause wins."""
        with self._lock:
            if self.alarm is None:
                places = {self._rank: self._position()}
                with contextlib.suppress(RuntimeError):
                    cause = self._connection.compare_set("alarm", "", cause).decode()
                    self._connection.set(f"place/{self._rank}", json.dumps(places[self._rank]))
                    self._store.wait_for(self._connection, "place", 6 * TICK)
                    places = self._read("place")
                self.alarm = _describe(cause, places, self._store.world_size)
            return self.alarm

    def _interrupt(self, cause: str) -> None:
        """The main thread is blocked or busy: get the error to it, or failing that end the process."""
        message = self._sound(cause)
        if self._store.waiting:
            with contextlib.suppress(RuntimeError):
                self._connection.set(result_key(self._store.exchanges), ALARM)
        if self._raising.wait(0.2) or self._store.waiting:
            return

        def deliver(error: RanksDiverged) -> None:
            self._raising.set()
            RanksDiverged.__init__(error, message)

        kind = type(RanksDiverged.__name__, (RanksDiverged,), {"__init__": deliver})  # the call takes only a class
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.main_thread().ident or 0), ctypes.py_object(kind)
        )
        with contextlib.suppress(RuntimeError):
            self._connection.set(f"told/{self._rank}", "1")
        self.backends.abort()
        if not self._raising.wait(10 * TICK):
            print(f"{RanksDiverged.__name__}: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _position(self) -> str:
        """Where this rank is: the module, the operation, and the line of the user's code."""
        current = sys._current_frames()
        threads = [each for each in dict.fromkeys([self._thread, threading.main_thread().ident]) if each in current]
        frames = [frame for thread in threads for frame, _ in traceback.walk_stack(current[thread])]
        functions = [frame.f_code.co_name for frame in frames]
        parts = []
        for owner in (frame.f_locals.get("self") for frame in frames):
            if isinstance(owner, nn.Module) and owner in context.module_names:
                parts.append(f"in {context.module_names[owner] or 'the model'} ({type(owner).__name__})")
                break
        if collective := [frame for frame in frames if frame.f_code.co_filename.endswith("distributed_c10d.py")]:
            parts.append(f"in {collective[-1].f_code.co_name}()")
        elif "backward" in functions:
            parts.append("in backward")
        elif self._label and any(frame.f_globals.get("__package__") == __package__ for frame in frames):
            parts.append(f"at {self._label}")
        for frame in frames:
            if str(frame.f_globals.get("__name__")).split(".")[0] not in _PLUMBING:
                parts.append(f"at {frame.f_code.co_filename}:{frame.f_lineno}")
                break
        return ", ".join(parts) or "at an unknown place"


def _describe(cause: str, places: dict[int, str], size: int) -> str:
    ranks: dict[str, list[str]] = {}
    for rank in range(size):
        ranks.setdefault(f"was {places[rank]}" if rank in places else "did not answer", []).append(str(rank))
    lines = [f"  rank {', '.join(numbers)} {place}" for place, numbers in ranks.items()]
    return "\n".join([f"zero3_shim: {cause}.", *lines, _REMEDY])


def _pid_space() -> str:
    """Two processes with the same value can look each other up by process id."""
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()} {psutil.boot_time():.0f} {namespace.readlink() if namespace.exists() else ''}"
