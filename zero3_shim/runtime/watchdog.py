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
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from torch import nn

from zero3_shim.runtime.board import ALARM, Board
from zero3_shim.upstream import groups

TICK = 1.0
LONE_REQUEST_SECONDS = 100
_PLUMBING = ("torch", "deepspeed", "accelerate", "zero3_shim", "contextlib", "threading")
_LOST, _ENDED = "lost contact with them", "has ended while"
_REMEDY = (
    "Ranks may run different modules, but each must call backward, step and any collective of its own (all_reduce, "
    "gather, broadcast) equally often and in the same order. Move such a call out of the branch that only some ranks "
    "take, or call torch.distributed.barrier() before it, where waiting ranks serve the others."
)

module_names: "weakref.WeakKeyDictionary[nn.Module, str]" = weakref.WeakKeyDictionary()


class RanksDiverged(RuntimeError):
    """The ranks took paths that cannot be reconciled. No optimizer step has used the result."""


class Watchdog:
    def __init__(self, board: Board) -> None:
        self._board, self._store = board, board.connect()
        self._own, self._working = 0, False
        self._entered = (0, 0)  # rounds entered, and foreign collectives begun before the last of them
        self._label, self._patient, self._thread = "", True, threading.get_ident()
        self._raising = threading.Event()
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self.alarm: str | None = None
        self._store.set(f"process/{board.rank}", json.dumps([_pid_space(), os.getpid()]))
        self._watcher = threading.Thread(target=self._watch, name="zero3_shim watchdog", daemon=True)
        self._watcher.start()

    def enter_round(self, label: str, patient: bool) -> int:
        if self.alarm is not None:
            raise self.divergence("")
        self._entered = (self._entered[0] + 1, groups.collectives_started() - self._own)
        self._label, self._patient, self._thread = label, patient, threading.get_ident()
        return self._entered[1]

    @contextlib.contextmanager
    def own_collectives(self) -> Iterator[None]:
        self._working, before = True, groups.collectives_started()
        try:
            yield
        finally:
            self._own += groups.collectives_started() - before
            self._working = False

    def divergence(self, cause: str) -> RanksDiverged:
        self._raising.set()
        message = self._sound(f"the ranks {cause}")
        with contextlib.suppress(RuntimeError):
            self._store.set(f"told/{self._board.rank}", "1")
            self._board.wait_for(
                self._store, "told", 2 * TICK
            )  # ending now would give the others a broken connection for an error
        return RanksDiverged(message)

    def lost_contact(self, error: Exception) -> RanksDiverged:
        self._raising.set()
        self.alarm = self.alarm or (
            f"zero3_shim: rank {self._board.rank}, {self._position()}, needs the other ranks and {_LOST} "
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
                if cause := "see below" if self._store.check(["alarm"]) else self._diagnose(state, still_since):
                    return self._interrupt(cause)

    def _state(self) -> list[int]:
        entered, own, working = self._entered, self._own, self._working
        foreign = groups.collectives_started() - own
        return [*entered, entered[1] if working or self._working or own != self._own else foreign]

    def _diagnose(self, state: list[int], still_since: float) -> str | None:
        """Each published state was true once, and the test holds for stale ones too."""
        self._store.set(f"state/{self._board.rank}", json.dumps(state))
        rounds, foreign, _ = state
        states = self._read("state")
        for rank, (their_rounds, _, their_foreign) in states.items():
            if their_rounds < rounds and their_foreign > foreign:
                return f"rank {rank} began a collective that rank {self._board.rank} did not"
        if not self._board.waiting:
            return None
        for rank, (space, pid) in self._read("process").items():
            if space == _pid_space() and not _is_alive(pid):
                return f"rank {rank} {_ENDED} rank {self._board.rank} still needs it"
        alone = all(other[0] < rounds for rank, other in states.items() if rank != self._board.rank)
        if (
            not self._patient
            and self._board.rank == 0
            and alone
            and time.monotonic() - still_since > LONE_REQUEST_SECONDS
        ):
            return (
                f"rank 0 alone has waited {LONE_REQUEST_SECONDS} s for whole weights, and each rank holds a part of "
                "them. Save or read weights on every rank, not under `if rank == 0`"
            )
        return None

    def _read(self, topic: str) -> dict[int, Any]:
        keys = {rank: f"{topic}/{rank}" for rank in range(self._board.size)}
        if not self._store.check(list(keys.values())):
            keys = {rank: key for rank, key in keys.items() if self._store.check([key])}
        values = self._store.multi_get(list(keys.values())) if keys else []
        return {rank: json.loads(value) for rank, value in zip(keys, values, strict=True)}

    def _sound(self, cause: str) -> str:
        """Tell every rank, and put their positions together. The first cause wins."""
        with self._lock:
            if self.alarm is None:
                places = {self._board.rank: self._position()}
                with contextlib.suppress(RuntimeError):
                    cause = self._store.compare_set("alarm", "", cause).decode()
                    self._store.set(f"place/{self._board.rank}", json.dumps(places[self._board.rank]))
                    self._board.wait_for(self._store, "place", 6 * TICK)
                    places = self._read("place")
                self.alarm = _describe(cause, places, self._board.size)
            return self.alarm

    def _interrupt(self, cause: str) -> None:
        """The main thread is blocked or busy: get the error to it, or failing that end the process."""
        message = self._sound(cause)
        if self._board.waiting:
            with contextlib.suppress(RuntimeError):
                self._store.set(self._board.result_key(self._board.exchanges), ALARM)
        if self._raising.wait(0.2) or self._board.waiting:
            return

        def deliver(error: RanksDiverged) -> None:
            self._raising.set()
            RanksDiverged.__init__(error, message)

        kind = type(RanksDiverged.__name__, (RanksDiverged,), {"__init__": deliver})  # the call takes only a class
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(threading.main_thread().ident or 0), ctypes.py_object(kind)
        )
        with contextlib.suppress(RuntimeError):
            self._store.set(f"told/{self._board.rank}", "1")
        groups.break_collectives()
        if not self._raising.wait(10 * TICK):
            print(f"{RanksDiverged.__name__}: {message}", file=sys.stderr, flush=True)
            os._exit(1)

    def _position(self) -> str:
        frames = sys._current_frames()
        threads = dict.fromkeys([self._thread, threading.main_thread().ident])
        stack = [entry for thread in threads if thread in frames for entry in traceback.walk_stack(frames[thread])]
        package = {frame: str(frame.f_globals.get("__name__")).split(".")[0] for frame, _ in stack}
        owners = (frame.f_locals.get("self") for frame, _ in stack)
        module = next((owner for owner in owners if isinstance(owner, nn.Module) and owner in module_names), None)
        parts = [] if module is None else [f"in {module_names[module] or 'the model'} ({type(module).__name__})"]
        public = [f.f_code.co_name for f, _ in stack if f.f_code.co_filename.endswith("distributed_c10d.py")]
        if public:
            parts.append(f"in {public[-1]}()")
        elif any(frame.f_code.co_name == "backward" for frame, _ in stack):
            parts.append("in backward")
        elif self._label and any(frame.f_code.co_name == "_round" for frame, _ in stack):
            parts.append(f"at {self._label}")
        user = next(((frame, line) for frame, line in stack if package[frame] not in _PLUMBING), None)
        return (
            ", ".join(parts + ([f"at {user[0].f_code.co_filename}:{user[1]}"] if user else [])) or "at an unknown place"
        )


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


def _is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
