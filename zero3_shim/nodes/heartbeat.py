"""Keeps every rank in touch with rank 0, so that all of them learn how a step of the job ended.

A collective waits half an hour for a peer that has lost its power or its link. These sockets belong to a process that
does nothing else, so a slow training step is never taken for a lost node.
"""

import contextlib
import json
import resource
import selectors
import signal
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from zero3_shim.nodes.place import Place

NODE_LOST = 75  # EX_TEMPFAIL: the job is worth submitting again

# Time is counted in ticks, not read off the clock, so a job that was suspended finds nobody overdue when it resumes.
_TICKS_PER_SECOND = 10
_SETTLING_TICKS = 20
_LONGEST_MESSAGE = 1 << 16
# How a rank ends when a peer has vanished: with an exception, or aborted by NCCL's watchdog.
_KNOCK_ON_CODES = (1, 128 + signal.SIGABRT)


class Outcome(NamedTuple):
    code: int
    reason: str = ""


SUCCESS = Outcome(0)
Poll = Callable[[], Outcome | None]  # this rank's own outcome, or None while it works


@dataclass(eq=False)
class _Peer:
    connection: socket.socket
    rank: int | None = None
    unread: bytes = b""
    silent_ticks: int = 0
    closed: bool = False

    def send(self, message: dict) -> None:
        with contextlib.suppress(OSError):  # a dead peer shows when it is next read
            self.connection.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> list[Any]:
        try:
            data = self.connection.recv(_LONGEST_MESSAGE)
            *lines, self.unread = (self.unread + data).split(b"\n")
            self.closed = not data or len(self.unread) > _LONGEST_MESSAGE
            self.silent_ticks = 0
            return [json.loads(line) for line in lines]
        except (OSError, ValueError, RecursionError):
            self.closed = True
            return []


class Heartbeat:
    """One rank's end. Every rank calls `agree` once for each step; the first step is the joining itself."""

    def __init__(self, place: Place, port: int, join_timeout: int, silence: int) -> None:
        self.place, self.port, self.join_timeout, self.silence = place, port, join_timeout, silence
        self._selector = selectors.DefaultSelector()
        self._peers: list[_Peer] = []
        self._listener: socket.socket | None = None
        self._joined = {0}
        self._ticks = 0
        self._successes: set[int] = set()
        self._failures: dict[int, Outcome] = {}
        self._verdict: Outcome | None = None

    def agree(self, poll: Poll) -> Outcome:
        """Success once every rank has succeeded, or else the failure that set off the others."""
        self.place.meet(self.place.rank, self.place.introduction())
        return self._lead(poll) if self.place.rank == 0 else self._follow(poll)

    def _lead(self, poll: Poll) -> Outcome:
        if not self._listener and self.place.world_size > 1:
            try:
                self._listen()
            except OSError as error:
                return Outcome(2, f"cannot listen on port {self.port} ({error}). Choose another --master-port.")
        self._successes, settling = set(), 0
        while settling < _SETTLING_TICKS and len(self._successes | set(self._failures)) < self.place.world_size:
            self._tick()
            if own := poll():
                self._record(0, own)
            if self._ticks >= self.join_timeout * _TICKS_PER_SECOND:
                self._record_missing()
            settling += bool(self._failures)
        verdict = self._first_cause()
        if self._listener and self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()
        for peer in self._peers:
            peer.send({"outcome": verdict})
        return verdict

    def _follow(self, poll: Poll) -> Outcome:
        if not self._peers and (failure := self._connect(poll)):
            return failure
        reported, self._verdict = None, None
        while not self._verdict and not self._failures:
            if (own := poll()) and own != reported:
                self._peers[0].send({"outcome": own})
                reported = own
            self._tick()
        if reported and reported.code:
            self._record(self.place.rank, reported)
        return self._verdict or self._first_cause()

    def _record(self, rank: int, outcome: Outcome) -> None:
        if outcome.code:
            self._failures.setdefault(rank, outcome)
        else:
            self._successes.add(rank)

    def _record_missing(self) -> None:
        for rank in set(range(self.place.world_size)) - self._joined:
            advice = "Look at its own log, and check its --node-rank and that it can reach "
            reason = f"never joined within {self.join_timeout} s. {advice}{self.place.address}:{self.port}."
            self._record(rank, Outcome(NODE_LOST, reason))

    def _first_cause(self) -> Outcome:
        if not self._failures:
            return SUCCESS
        cause = min(self._failures.values(), key=lambda outcome: outcome.code in _KNOCK_ON_CODES)
        ranks = [rank for rank, outcome in self._failures.items() if outcome == cause]
        return Outcome(cause.code, f"{self.place.name(ranks)}: {cause.reason}")

    def _listen(self) -> None:
        # A host's own name often resolves to loopback there, so the address to bind is not the one that peers use.
        if self.place.address in ("localhost", "127.0.0.1"):
            self._listener = socket.create_server(("127.0.0.1", self.port), backlog=socket.SOMAXCONN)
        else:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            self._listener = socket.create_server(
                ("", self.port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
            )
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, self.place.world_size + 256)), hard))
        self._selector.register(self._listener, selectors.EVENT_READ)

    def _connect(self, poll: Poll) -> Outcome | None:
        deadline = time.monotonic() + self.join_timeout
        while not ((own := poll()) and own.code):
            try:
                peer = self._add(socket.create_connection((self.place.address, self.port), timeout=2), rank=0)
            except OSError as error:
                if time.monotonic() > deadline:
                    where = f"{self.place.address}:{self.port} gave no answer ({error})"
                    advice = "Look at its own log, and check --master-addr and the firewall."
                    own = Outcome(NODE_LOST, f"never joined within {self.join_timeout} s: {where}. {advice}")
                    self._record(0, own)
                    return self._first_cause()
                time.sleep(0.1)
            else:
                peer.send({"rank": self.place.rank, "size": self.place.world_size, **self.place.introduction()})
                return None
        self._record(self.place.rank, own)
        return self._first_cause()

    def _add(self, connection: socket.socket, rank: int | None = None) -> _Peer:
        connection.setblocking(False)
        self._peers.append(_Peer(connection, rank))
        self._selector.register(connection, selectors.EVENT_READ, self._peers[-1])
        return self._peers[-1]

    def _tick(self) -> None:
        end = time.monotonic() + 1 / _TICKS_PER_SECOND
        while (left := end - time.monotonic()) > 0 and not self._verdict:
            for key, _ in self._selector.select(left):
                if key.data:
                    self._read(key.data)
                elif self._listener:
                    with contextlib.suppress(OSError):
                        self._add(self._listener.accept()[0])
        self._ticks += 1
        for peer in self._peers:
            peer.silent_ticks += 1
            if self._ticks % (_TICKS_PER_SECOND // 2) == 0:
                peer.send({})
            if peer.rank is not None and peer.silent_ticks > self.silence * _TICKS_PER_SECOND:
                reason = f"no heartbeat for {self.silence} s: the node or its link is down."
                self._record(peer.rank, Outcome(NODE_LOST, reason))

    def _read(self, peer: _Peer) -> None:
        for message in peer.receive():
            if peer.rank is None:
                self._greet(peer, message)
            elif "outcome" in message and self.place.rank == 0:
                self._record(peer.rank, Outcome(*message["outcome"]))
            elif "outcome" in message:
                self._verdict = Outcome(*message["outcome"])
            elif "host" in message:
                self.place.meet(0, message)
        if peer.closed:
            self._selector.unregister(peer.connection)
            peer.connection.close()
            if peer.rank is not None:
                self._record(peer.rank, Outcome(NODE_LOST, "the connection was lost: the node or its job was killed."))

    def _greet(self, peer: _Peer, message: Any) -> None:
        """A caller that does not introduce itself, such as a port scanner, is no part of the job."""
        match message:
            case {"rank": int(rank), "size": int(size), "node": int(), "host": str(host)}:
                if size != self.place.world_size:
                    reason = f"was started for a job of size {self.place.world_size}, but {host} for one of {size}."
                    self._record(0, Outcome(2, reason))
                elif rank in self._joined:
                    self._record(rank, Outcome(2, f"its rank is also claimed by {host}. Check each --node-rank."))
                elif 0 < rank < size:
                    peer.rank = rank
                    self._joined.add(rank)
                    self.place.meet(rank, message)
                    peer.send(self.place.introduction())
