"""Private names of torch.distributed."""

import contextlib
import datetime
import functools
import itertools
import os
import socket
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

_starts = itertools.count()


def world() -> Any:
    return dist.group.WORLD


def collectives_started() -> int:
    """How many collectives this rank has begun in groups that hold every rank."""
    return sum(backend._get_sequence_number_for_group() for backend in _backends(world(), len(c10d._world.pg_map)))


@functools.lru_cache(maxsize=1)
def _backends(default: Any, group_count: int) -> list[Any]:
    """Groups of another kind than the default one are left out: background threads use those, in their own time."""
    found, kind = [], dist.get_backend(default)
    for group in [g for g in c10d._world.pg_map if g.size() == default.size() and dist.get_backend(g) == kind]:
        for device in group._device_types:
            backend: Any = group._get_backend(device)
            with contextlib.suppress(RuntimeError):  # some backends do not count
                backend._get_sequence_number_for_group()
                found.append(backend)
    return found


def timeout() -> datetime.timedelta:
    """How long the job's own collectives wait."""
    backend = world()._get_backend(world()._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", c10d.default_pg_timeout)


def store_address() -> tuple[str, int, Any]:
    """Host and port of a TCP store that every rank reaches, and the server if this call started one."""
    store = default = c10d._get_default_store()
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


def job_token() -> str:
    """Tells this process group from an earlier one on the same store, after a restart or a second start."""
    key = f"zero3_shim/token/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_starts)}"
    return c10d._get_default_store().compare_set(key, "", os.urandom(8).hex()).decode()


def break_collectives() -> None:
    """Make this rank's blocked collectives fail now."""
    for backend in _backends(world(), len(c10d._world.pg_map)):
        with contextlib.suppress(RuntimeError, AttributeError):
            if backend.name() == "gloo":  # it has no abort, but a timeout closes every connection
                nobody = backend.recv([torch.zeros(1)], (backend.rank() + 1) % backend.size(), 0x5A3)
                nobody.wait(datetime.timedelta(milliseconds=1))
            else:
                backend.abort()
