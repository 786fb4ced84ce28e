"""The keys, optimizers and schedulers of each DeepSpeed release, from schema.json (see scripts/dev/schema)."""

import json
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from zero3_shim.validate.job import Release
from zero3_shim.validate.values import KeyPath

History = list[tuple[Release, Any]]  # the value from each release on; None where there is none


class Key(NamedTuple):
    type: str | None = None  # object, bool, int, float, str or list
    checked: bool = False  # pydantic converts and checks the value; otherwise DeepSpeed uses it as written
    strict: bool = False  # a block that refuses unknown keys
    open: bool = False  # a block that is passed on whole, so any key in it may be read
    nullable: bool = False
    choices: list[Any] | None = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    same_as: str | None = None  # the sibling that this key is another name for
    deprecated: bool = False
    refused: bool = False  # a removed feature, refused whatever its value


class Signature(NamedTuple):
    accepted: list[str]
    required: list[str]


@cache
def _tables() -> dict[str, Any]:
    tables: dict[str, Any] = json.loads(Path(__file__).with_name("schema.json").read_bytes())
    return tables


@cache
def _release(text: str) -> Release:
    return Release(*map(int, text.split(".")))


@cache
def releases() -> list[Release]:
    return [_release(text) for text in _tables()["releases"]]


def history(table: str, name: str) -> History:
    return [(_release(text), value) for text, value in _tables()[table].get(name, {}).items()]


class Schema:
    """One release's tables. A release that was not read gets those of the nearest one before it."""

    def __init__(self, release: Release) -> None:
        self.release = max(release, releases()[0])
        self.exact = release in releases()
        self.keys = {tuple(name.split(".")): Key(**spec) for name, spec in self._entries("keys")}
        self.optimizers = [name for name, _ in self._entries("optimizers")]
        self.signatures = {name: Signature(**spec) for name, spec in self._entries("signatures")}

    def _entries(self, table: str) -> Iterator[tuple[str, Any]]:
        for name in _tables()[table]:
            values = [value for release, value in history(table, name) if release <= self.release]
            if values and values[-1] is not None:
                yield name, values[-1]

    @cached_property
    def homes(self) -> dict[str, list[KeyPath]]:
        """For each key's own name, the blocks that have it."""
        homes: dict[str, list[KeyPath]] = {}
        for path, key in self.keys.items():
            if not key.refused and path[0] not in ("bfloat16", "autotuning", "data_efficiency", "compression_training"):
                homes.setdefault(path[-1], []).append(path[:-1])
        return homes

    def children(self, parent: KeyPath) -> list[str]:
        return [
            path[-1] for path, key in self.keys.items() if path[:-1] == parent and not (key.refused or key.deprecated)
        ]

    def added(self, table: str, name: str) -> Release | None:
        """The next release that has this entry."""
        return next((at for at, value in history(table, name) if at > self.release and _is_live(value)), None)

    def removed(self, table: str, name: str) -> Release | None:
        """The release, this one or an earlier one, that took this entry away."""
        return next((at for at, value in history(table, name) if at <= self.release and not _is_live(value)), None)


def _is_live(value: Any) -> bool:
    return value is not None and value != {"refused": True}


@cache
def schema_of(release: Release) -> Schema:
    return Schema(release)
