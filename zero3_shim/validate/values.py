"""Key paths into parsed configs, and how the values found there are read and quoted."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

KeyPath = tuple[str, ...]

AUTO = "auto"
ABSENT: Any = object()

_LONGEST_QUOTE = 60
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0"), False),
}


def key_path(path: str | KeyPath) -> KeyPath:
    """Paths that come from a file are tuples, because a user's key may itself hold a dot."""
    if isinstance(path, tuple):
        return path
    return tuple(path.split(".")) if path else ()


def lookup(root: Any, path: str | KeyPath) -> Any:
    for key in key_path(path):
        if not isinstance(root, Mapping) or key not in root:
            return ABSENT
        root = root[key]
    return root


def walk(root: Mapping[str, Any], prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in root.items():
        yield (*prefix, key), value
        if isinstance(value, Mapping):
            yield from walk(value, (*prefix, key))


def nest(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Nested dicts from dotted paths. A value of ABSENT takes out whatever earlier paths put there."""
    root: dict[str, Any] = {}
    for path, value in settings.items():
        *parents, key = key_path(path)
        block = root
        for parent in parents:
            block = block.get(parent, {}) if value is ABSENT else block.setdefault(parent, {})
        if value is ABSENT:
            block.pop(key, None)
        else:
            block[key] = dict(value) if isinstance(value, dict) else value
    return root


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_number(value: Any) -> int | float | None:
    """The finite number that `value` holds, quoted or not."""
    if not is_number(value) and not isinstance(value, str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    if not math.isfinite(number):
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def as_boolean(value: Any) -> bool | None:
    """The boolean that pydantic would read from `value`."""
    if isinstance(value, str):
        return _BOOLEAN_WORDS.get(value.lower())
    return bool(value) if value in (0, 1) else None


def quote(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= _LONGEST_QUOTE else f"{text[:_LONGEST_QUOTE]}..."


def dotted(path: str | KeyPath) -> str:
    text = ".".join(key_path(path))
    return text if len(text) <= 2 * _LONGEST_QUOTE else f"{text[: 2 * _LONGEST_QUOTE]}..."


def closest(word: str, candidates: Iterable[str], cutoff: float = 0.7) -> str | None:
    import difflib  # slow to import, and a sound file has no need of it

    by_lower_case = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(word[:_LONGEST_QUOTE].lower(), by_lower_case, 1, cutoff)
    return by_lower_case[matches[0]] if matches else None
