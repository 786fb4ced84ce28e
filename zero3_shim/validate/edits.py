"""Edits to a JSON document that leave the rest of its text as it was."""

import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from zero3_shim.validate.document import Document, Span
from zero3_shim.validate.values import KeyPath, lookup


class Splice(NamedTuple):
    span: Span
    text: str


class Write(NamedTuple):
    """Gives the key this value, adding the key to its block if need be."""

    value: Any


class Rename(NamedTuple):
    key: str


class Delete(NamedTuple):
    pass


Edit = Splice | Write | Rename | Delete


def splices(document: Document, path: KeyPath, edit: Edit) -> list[Splice]:
    """The changes of text that make up an edit of the key at `path`; none if it cannot be made."""
    entry = document.entries.get(path)
    match edit:
        case Splice(span, ""):
            return [_removal(document.text, span)]
        case Splice():
            return [edit]
        case Write(value):
            return [Splice(entry.value, json.dumps(value))] if entry else _insertion(document, path, value)
        case Rename(key) if entry:
            return [Splice(entry.key, json.dumps(key))]
        case Delete() if entry:
            return _deletion(document, path)
    return []


def apply(text: str, edits: Iterable[list[Splice]]) -> tuple[str, int]:
    """The new text, and how many edits it holds. One that touches an earlier one is left for another pass."""
    chosen: list[Splice] = []
    count, reached = 0, -1
    for edit in sorted(map(sorted, edits)):
        if edit[0].span.start >= reached:
            chosen += edit
            count, reached = count + 1, max(edit[-1].span.end, edit[-1].span.start + 1)
    pieces, at = [], 0
    for span, replacement in chosen:
        pieces += [text[at : span.start], replacement]
        at = span.end
    return "".join([*pieces, text[at:]]), count


def _space_before(text: str, offset: int, space: str) -> int:
    while offset and text[offset - 1] in space:
        offset -= 1
    return offset


def _removal(text: str, span: Span) -> Splice:
    """Takes the whole line when nothing else is on it, and else the space that would be left over."""
    start = _space_before(text, span.start, " \t")
    rest = re.compile(r"[ \t]*(\r\n?|\n|\Z)?").match(text, span.end)
    assert rest
    if rest[1] is not None:
        alone = start == 0 or text[start - 1] in "\r\n"
        alone = alone and span != (0, 1)  # a byte-order mark is not a line
        return Splice(Span(start, rest.end() if alone else span.end), "")
    return Splice(Span(span.start, rest.end() if span.end - span.start > 1 else span.end), "")


def _siblings(document: Document, path: KeyPath) -> list[KeyPath]:
    block = lookup(document.values, path[:-1])
    return [(*path[:-1], key) for key in block] if isinstance(block, dict) else []


def _insertion(document: Document, path: KeyPath, value: Any) -> list[Splice]:
    siblings = _siblings(document, path)
    if not siblings:
        return []
    text, last = document.text, document.entries[siblings[-1]]
    space = text[_space_before(text, last.key.start, " \t\r\n") : last.key.start]
    indent = len(space.rstrip(" \t"))
    newline = "\r\n" if space[:indent].endswith("\r\n") else space[:indent][-1:]
    gap = newline + space[indent:] or " "
    new = f"{json.dumps(path[-1])}: {json.dumps(value)}"
    if text[last.value.end :].lstrip().startswith("}"):
        return [Splice(Span(last.value.end, last.value.end), f",{gap}{new}")]
    return [Splice(Span(last.key.start, last.key.start), f"{new},{gap}")]  # keeps a comment with its own key


def _deletion(document: Document, path: KeyPath) -> list[Splice]:
    text, entry = document.text, document.entries[path]
    if entry.comma is not None:
        return [_removal(text, Span(entry.key.start, entry.comma + 1))]
    siblings = _siblings(document, path)
    comma = document.entries[siblings[-2]].comma if len(siblings) > 1 and siblings[-1] == path else None
    if comma is not None and not text[comma + 1 : entry.key.start].strip():
        return [Splice(Span(comma, entry.value.end), "")]
    removal = _removal(text, Span(entry.key.start, entry.value.end))
    return [removal] if comma is None else [Splice(Span(comma, comma + 1), ""), removal]
