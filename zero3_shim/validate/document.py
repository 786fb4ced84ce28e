"""A config file's text, its values, and where each of them stands."""

import re
from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from zero3_shim.findings import Location
from zero3_shim.validate.values import ABSENT, KeyPath, lookup

BOM = "\ufeff"
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_ITEMS = 10_000


class CannotCheck(Exception):
    """The file cannot be read, or is past a limit. That says nothing of whether it would train."""


def check_limits(depth: int, items: int) -> None:
    if depth > MAX_DEPTH:
        raise CannotCheck(f"nested more than {MAX_DEPTH} levels deep, which is the limit")
    if items > MAX_ITEMS:
        raise CannotCheck(f"holds more than {MAX_ITEMS:,} keys, values and comments, which is the limit")


class Span(NamedTuple):
    start: int
    end: int


class Fault(Exception):
    """Text that no front end can read."""

    def __init__(self, message: str, fix: str, span: Span) -> None:
        super().__init__(message)
        self.message, self.fix, self.span = message, fix, span


@dataclass
class Entry:
    key: Span
    value: Span
    comma: int | None = None  # the offset of the comma that follows


QuirkKind = Literal["bom", "comment", "trailing comma", "missing comma", "literal", "quotes", "braces", "duplicate"]


class Quirk(NamedTuple):
    """Something that is not strict JSON, and what strict JSON has in its place where that is beyond doubt."""

    kind: QuirkKind
    span: Span
    path: KeyPath = ()
    strict: str | None = None


@dataclass
class Document:
    file: str
    text: str
    values: dict[str, Any] = field(default_factory=dict)
    entries: dict[KeyPath, Entry] = field(default_factory=dict)
    quirks: list[Quirk] = field(default_factory=list)
    fault: Fault | None = None

    @cached_property
    def _line_starts(self) -> list[int]:
        first = int(self.text.startswith(BOM))
        return [first, *(match.end() for match in re.finditer(r"\r\n?|\n", self.text))]

    @cached_property
    def _lines(self) -> list[str]:
        return re.split(r"\r\n?|\n", self.text.removeprefix(BOM))

    def span_of(self, path: KeyPath) -> Span:
        """A key with its value. For a key that is missing, the nearest block that is there."""
        for length in range(len(path), 0, -1):
            if lookup(self.values, path[:length]) is not ABSENT and (entry := self.entries.get(path[:length])):
                short = length == len(path) and "\n" not in self.text[entry.key.start : entry.value.end]
                return Span(entry.key.start, max(entry.value.end, entry.key.end)) if short else entry.key
        return Span(0, 0)

    def locate(self, span: Span) -> Location:
        starts = self._line_starts
        start = max(span.start, starts[0])
        line = bisect_right(starts, start)
        column = start - starts[line - 1] + 1
        return Location(self.file, line, column, max(span.end - start, 1), self._lines[line - 1])
