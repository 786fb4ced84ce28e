"""Private names of torch.distributed."""

import contextlib
import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

default_store = c10d._get_default_store


class WorldBackends:
    """The backends of the groups that hold every rank."""

    def __init__(self) -> None:
        self._groups_seen = 0
        self._backends: list[Any] = []

    def collectives_started(self) -> int:
        return sum(backend._get_sequence_number_for_group() for backend in self._current())

    def abort(self) -> None:
        """Make this rank's blocked collectives fail now."""
        for backend in self._current():
            with contextlib.suppress(RuntimeError, AttributeError):
                if backend.name() == "gloo":  # it has no abort, but a timeout closes every connection
                    nobody = backend.recv([torch.zeros(1)], (backend.rank() + 1) % backend.size(), 0x5A3)
                    nobody.wait(datetime.timedelta(milliseconds=1))
                else:
                    backend.abort()

    def _current(self) -> list[Any]:
        """Groups of another kind than the default one are left out: background threads use those, in their own time."""
        if self._groups_seen != len(c10d._world.pg_map):
            groups, size, kind = list(c10d._world.pg_map), dist.get_world_size(), dist.get_backend()
            backends: list[Any] = []
            for group in (group for group in groups if group.size() == size and dist.get_backend(group) == kind):
                for device in group._device_types:
                    backend: Any = group._get_backend(device)
                    with contextlib.suppress(RuntimeError):  # some backends do not count
                        backend._get_sequence_number_for_group()
                        backends.append(backend)
            self._groups_seen, self._backends = len(groups), backends
        return self._backends


def timeout() -> datetime.timedelta:
    """How long the job's own collectives wait."""
    world: Any = dist.group.WORLD
    backend = world._get_backend(world._device_types[0])
    return getattr(getattr(backend, "options", None), "_timeout", c10d.default_pg_timeout)
