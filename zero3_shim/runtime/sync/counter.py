"""Counts the collectives that the user's code begins, which the runtime's own must never be paired with."""

import contextlib
from collections.abc import Iterator

from zero3_shim.compat.groups import Backends


class ForeignCounter:
    def __init__(self) -> None:
        self.backends = Backends()
        self._not_counted = (0, 0)
        self._frozen: tuple[int, int] | None = None

    def read(self) -> tuple[int, int]:
        """In the groups whose order matters, and in all groups. Any thread may ask."""
        while True:
            frozen, (own_ordered, own_all) = self._frozen, self._not_counted
            if frozen is not None:
                return frozen
            ordered, in_all = self.backends.started()
            if self._frozen is None and self._not_counted == (own_ordered, own_all):
                return ordered - own_ordered, in_all - own_all

    def add(self, count: int) -> None:
        self._not_counted = (self._not_counted[0] - count, self._not_counted[1])

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """For the runtime's own collectives, and for sends and receives, which ranks make different numbers of."""
        if self._frozen is not None:
            yield
            return
        before = self._frozen = self.read()
        try:
            yield
        finally:
            ordered, in_all = self.backends.started()
            self._not_counted, self._frozen = (ordered - before[0], in_all - before[1]), None
