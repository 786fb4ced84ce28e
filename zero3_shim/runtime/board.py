"""Carries small messages between ranks through the job's TCP store, so that no device is synchronised."""

import json
import time
from typing import Any

import torch.distributed as dist

from zero3_shim.upstream import groups

ALARM = b"alarm"
_PATIENCE = 3


class Board:
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._host, self._port, self._server = groups.store_address()
        self._prefix, self._timeout = f"zero3_shim/{groups.job_token()}", groups.timeout()
        self._store = self.connect()
        self.exchanges = 0
        self.waiting = False

    def connect(self) -> Any:
        """A connection serves one request at a time, so each thread needs its own."""
        return dist.PrefixStore(self._prefix, dist.TCPStore(self._host, self._port, timeout=self._timeout))

    def exchange(self, message: Any) -> list[Any] | None:
        """The distinct messages of all ranks, in one order everywhere; None if an alarm ended the wait."""
        store, number = self._store, self.exchanges
        self.waiting = True
        try:
            store.append("posts", json.dumps(message, separators=(",", ":")) + "\n")
            if store.add("arrivals", 1) < self.size * (number + 1):
                posts = store.get(self.result_key(number))
            else:
                posts = b"\n".join(sorted(set(store.get("posts").splitlines())))
                store.set("posts", "")
                store.set(self.result_key(number), posts)
                store.delete_key(self.result_key(number - 1))
        finally:
            self.waiting = False
        self.exchanges += 1
        return None if posts == ALARM else [json.loads(line) for line in posts.splitlines()]

    def all_present(self, occasion: str) -> bool:
        """Whether every rank has a board by now. Those that ask on one occasion get one answer."""
        answer = "yes" if self.wait_for(self._store, "process", _PATIENCE) else "no"
        return self._store.compare_set(f"present/{occasion}", "", answer) == b"yes"

    def wait_for(self, store: Any, topic: str, seconds: float) -> bool:
        """Whether every rank posted under `topic` in time. The store's own timeout would log an error."""
        deadline = time.monotonic() + seconds
        while not (complete := store.check([f"{topic}/{rank}" for rank in range(self.size)])):
            if time.monotonic() > deadline:
                break
            time.sleep(0.02)
        return complete

    @staticmethod
    def result_key(number: int) -> str:
        return f"result/{number}"
