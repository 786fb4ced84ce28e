"""Carries small messages between ranks through the job's TCP store, so that no device is synchronised."""

import datetime
import os
import socket
import time
from typing import Any

import torch
import torch.distributed as dist

from zero3_shim.compat import groups
from zero3_shim.runtime.sync.messages import Post, decode

ALARM = b"alarm"
result_key = "result/{}".format


class RoundStore:
    def __init__(self, session: int) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._host, self._port, self._server = _tcp_store()
        # The token tells this job from an earlier one on the same store, after a restart or a second start.
        key = f"zero3_shim/token/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{session}"
        self._prefix = "zero3_shim/" + groups.default_store().compare_set(key, "", os.urandom(8).hex()).decode()
        self._store = self.connect()
        self._host_group: Any = None
        self.exchanges = 0
        self.waiting = False

    def connect(self) -> Any:
        """A connection serves one request at a time, so each thread needs its own."""
        return dist.PrefixStore(self._prefix, dist.TCPStore(self._host, self._port, timeout=groups.timeout()))

    def exchange(self, post: Post) -> list[Post]:
        """The distinct posts of all ranks; none if an alarm ended the wait."""
        store, number = self._store, self.exchanges
        self.waiting = True
        try:
            store.append("posts", post.encode() + "\n")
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
        return [] if posts == ALARM else decode(posts)

    def peek(self) -> list[Post]:
        """What has been posted in the open round, which this rank has not joined."""
        return decode(self._store.get("posts")) if self._store.check(["posts"]) else []

    def wait_without_limit(self) -> None:
        self._store.set_timeout(datetime.timedelta(days=20))  # the most that its milliseconds can hold

    def all_gather_on_hosts(self, part: torch.Tensor) -> torch.Tensor:
        """One row for each rank's `part`. Its group is made on first use, so most jobs never open its port."""
        if self._host_group is None:
            family, kind, _, _, address = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(address)  # sends nothing; the kernel only picks the route to the store
                own_address = probe.getsockname()[0]
            self._host_group = groups.host_group(dist.PrefixStore("hosts", self._store), own_address)
        rows = part.new_empty(self.world_size, len(part))
        self._host_group.allgather([list(rows)], [part]).wait()
        return rows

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
