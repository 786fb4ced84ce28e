"""Carries small messages between ranks through the job's TCP store, so that no device is synchronised."""

import json
import os
import socket
import time
from typing import Any

import torch.distributed as dist

from zero3_shim.compat import groups

ALARM = b"alarm"
result_key = "result/{}".format
_SECONDS_TO_APPEAR = 3


class RoundStore:
    def __init__(self, session: int) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._host, self._port, self._server = _tcp_store()
        # The token tells this job from an earlier one on the same store, after a restart or a second start.
        key = f"zero3_shim/token/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{session}"
        self._prefix = "zero3_shim/" + groups.default_store().compare_set(key, "", os.urandom(8).hex()).decode()
        self._store = self.connect()
        self.exchanges = 0
        self.waiting = False

    def connect(self) -> Any:
        """A connection serves one request at a time, so each thread needs its own."""
        return dist.PrefixStore(self._prefix, dist.TCPStore(self._host, self._port, timeout=groups.timeout()))

    def exchange(self, message: Any) -> list[Any] | None:
        """The distinct messages of all ranks, in one order everywhere; None if an alarm ended the wait."""
        store, number = self._store, self.exchanges
        self.waiting = True
        try:
            store.append("posts", json.dumps(message, separators=(",", ":")) + "\n")
            if store.add("arrivals", 1) < self.world_size * (number + 1):
                posts = store.get(result_key(number))
            else:  # the last to arrive publishes the result
                posts = b"\n".join(sorted(set(store.get("posts").splitlines())))
                store.set("posts", "")
                store.set(result_key(number), posts)
                store.delete_key(result_key(number - 1))
        finally:
            self.waiting = False
        self.exchanges += 1
        return None if posts == ALARM else [json.loads(line) for line in posts.splitlines()]

    def all_present(self, occasion: str) -> bool:
        """Whether every rank has connected by now. Those that ask on one occasion get one answer."""
        answer = "yes" if self.wait_for(self._store, "process", _SECONDS_TO_APPEAR) else "no"
        return self._store.compare_set(f"present/{occasion}", "", answer) == b"yes"

    def wait_for(self, store: Any, topic: str, seconds: float) -> bool:
        """Whether every rank posted under `topic` in time. The store's own timeout would log an error."""
        deadline = time.monotonic() + seconds
        while not store.check([f"{topic}/{rank}" for rank in range(self.world_size)]):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def _tcp_store() -> tuple[str, int, Any]:
    """Host and port of a TCP store that every rank reaches, and the server if this call started one."""
    store = default = groups.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host, store.port, None
    server = None
    if dist.get_rank() == 0:  # a file store polls, far too slowly
        host = os.environ.get("MASTER_ADDR") or socket.gethostname()
        listener = socket.create_server((host, 0))
        port = listener.getsockname()[1]
        server = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        default.set("zero3_shim/address", f"{host} {port}")
    name, number = default.get("zero3_shim/address").decode().split()
    return name, int(number), server
