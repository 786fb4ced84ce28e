"""Reads JSON as people write it, keeping positions and a list of whatever is not strict JSON.

Neither `json` nor `hjson` gives positions, and each stops at or misreads something that the other accepts. This reader
takes the author's meaning, so that the rest of the file can be checked; rules/syntax.py says what each library does.
"""

import json
import re
from typing import Any

from zero3_shim.validate.document import BOM, Document, Entry, Fault, Quirk, QuirkKind, Span, check_limits
from zero3_shim.validate.values import KeyPath, quote

_SPACE = re.compile(r"[ \t\r\n]*")
_COMMENT = re.compile(r"(?://|#)[^\r\n]*|/\*.*?\*/", re.DOTALL)
_STRING = re.compile(r""""(?:[^"\\\r\n]|\\.)*"|'(?:[^'\\\r\n]|\\.)*'""")
_BARE_KEY = re.compile(r"""[^\s,:\[\]{}"']+""")
_BARE_VALUE = re.compile(r"(?:[^\s,\]}#/]|/(?![/*])|[ \t]+(?=[^\s,\]}#/\"']))+")
_JSON_SCALAR = re.compile(r"true|false|null|NaN|-?Infinity|-?(?:0|[1-9][0-9]{0,3999})(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"[-+]?(?:[0-9][0-9_]{0,99}(?:\.[0-9_]*)?|\.[0-9_]+)(?:[eE][-+]?[0-9]{1,2})?")
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def read_json(document: Document) -> None:
    _Reader(document).read()


class _Reader:
    def __init__(self, document: Document) -> None:
        self.document = document
        self.text = document.text
        self.at = 0
        self.items = 0

    def read(self) -> None:
        if self.text.startswith(BOM):
            self.at = 1
            self._quirk("bom", 0, (), "")
        first = self._peek()
        start = self.at
        if not first:
            raise Fault("the file holds no settings", "Start from `zero3-shim config zero3`.", Span(0, 0))
        if self.text.startswith("```", start):
            raise Fault("the file starts with a Markdown fence", "Delete both ``` lines.", Span(start, start + 3))
        key = _STRING.match(self.text, start) or _BARE_KEY.match(self.text, start)
        if key and self.text[key.end() :].lstrip().startswith(":"):
            self._quirk("braces", start, ())
            values = self._object((), 1, closer="")
        else:
            values = self._value((), 0)
        if not isinstance(values, dict):
            message = f"the file holds {quote(values)}, where a config is one object"
            raise Fault(message, "Write the settings between { and }.", Span(start, self.at))
        if self._peek():
            raise self._expected("the end of the file", "Look above for a } too many, or delete what follows.")
        self.document.values = values

    def _quirk(self, kind: QuirkKind, start: int, path: KeyPath, strict: str | None = None) -> None:
        self.document.quirks.append(Quirk(kind, Span(start, self.at), path, strict))

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.at)
        self.at = match.end() if match else self.at
        self.items += match is not None and pattern is not _SPACE
        check_limits(0, self.items)
        return match[0] if match else ""

    def _peek(self) -> str:
        """Skips space and comments, and returns the next character: nothing at the end of the file."""
        while True:
            self._take(_SPACE)
            start = self.at
            if not self._take(_COMMENT):
                return self.text[self.at : self.at + 1]
            self._quirk("comment", start, (), "")

    def _expected(self, wanted: str, fix: str = "") -> Fault:
        if self.at >= len(self.text):
            end = len(self.text.rstrip())
            fix = "Close every { and [. If the file was cut short, restore the rest."
            return Fault(f"the file ends where {wanted} should follow", fix, Span(end, end))
        found = self.text[self.at]
        shown = repr(found) if found.isascii() else f"{found!r} (U+{ord(found):04X})"
        return Fault(f"expected {wanted}, found {shown}", fix or f"Write {wanted} here.", Span(self.at, self.at + 1))

    def _value(self, path: KeyPath, depth: int) -> Any:
        first = self._peek()
        if first in ("{", "["):
            self.items += 1
            check_limits(depth + 1, self.items)
            self.at += 1
            return self._object(path, depth + 1) if first == "{" else self._list(path, depth + 1)
        return self._string(path) if first in ('"', "'") else self._bare_value(path)

    def _object(self, path: KeyPath, depth: int, closer: str = "}") -> dict[str, Any]:
        values: dict[str, Any] = {}
        while self._peek() != closer:
            start = self.at
            key = self._key(path)
            key_span = Span(start, self.at)
            if key in values:
                self._quirk("duplicate", start, (*path, key))
            if self._peek() != ":":
                raise self._expected("a colon")
            self.at += 1
            self._peek()
            start = self.at
            values[key] = self._value((*path, key), depth)
            value_span = Span(start, self.at)
            self.document.entries[(*path, key)] = Entry(key_span, value_span, self._comma((*path, key), closer))
        self.at += len(closer)
        return values

    def _list(self, path: KeyPath, depth: int) -> list[Any]:
        values: list[Any] = []
        while self._peek() != "]":
            values.append(self._value((*path, str(len(values))), depth))
            self._comma(path, "]")
        self.at += 1
        return values

    def _comma(self, path: KeyPath, closer: str) -> int | None:
        end = self.at
        following = self._peek()
        if following == ",":
            comma = self.at
            self.at += 1
            if self._peek() == closer:
                self.document.quirks.append(Quirk("trailing comma", Span(comma, comma + 1), path, ""))
            return comma
        if following != closer:
            if following in ("", "]", "}", ":") or self.at == end:
                raise self._expected(f"a comma or {closer or 'the end of the file'}")
            self.document.quirks.append(Quirk("missing comma", Span(end, end), path, ","))
        return None

    def _key(self, parent: KeyPath) -> str:
        start = self.at
        if self.text.startswith(('"', "'"), start):
            return self._string(parent)
        if not (self.text[start : start + 1].isascii() and (key := self._take(_BARE_KEY))):
            raise self._expected("a key in straight double quotes")
        self._quirk("quotes", start, (*parent, key), json.dumps(key))
        return key

    def _string(self, path: KeyPath) -> str:
        start = self.at
        written = self._take(_STRING)
        if not written:
            raise Fault("this string is never closed", "Close it on the same line.", Span(start, start + 1))
        single = written[0] == "'"
        body = written[1:-1].replace("\\'", "'").replace('\\"', '"').replace('"', '\\"') if single else written[1:-1]
        try:
            value: str = json.loads(f'"{body}"', strict=False)
        except json.JSONDecodeError:
            message = "this string has a backslash that starts no JSON escape"
            raise Fault(message, "Double the backslash, or write / in a path.", Span(start, self.at)) from None
        if single or min(body, default=" ") < " ":
            self._quirk("quotes", start, path, json.dumps(value, ensure_ascii=False))
        return value

    def _bare_value(self, path: KeyPath) -> Any:
        start = self.at
        first = self.text[start : start + 1]
        if first == ":" or not first.isascii() or not (word := self._take(_BARE_VALUE)):
            raise self._expected("a value")
        if _JSON_SCALAR.fullmatch(word):
            return json.loads(word)
        value: Any
        if word.lower() in _WORDS:
            value = _WORDS[word.lower()]
        elif _PYTHON_NUMBER.fullmatch(word) and (digits := word.replace("_", "")).strip("+-.")[:1].isdigit():
            value = int(digits) if digits.lstrip("+-").isdigit() else float(digits)
        else:
            # Only a plain word is sure to be text: `$LR` or `2*8` stands for something else.
            self._quirk("quotes", start, path, json.dumps(word) if word.isidentifier() else None)
            return word
        self._quirk("literal", start, path, json.dumps(value))
        return value
