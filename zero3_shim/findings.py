"""What a check reports: one fault, what it will do, and what to do about it."""

from dataclasses import dataclass
from typing import Literal

Severity = Literal["error", "warning", "note"]

ERROR: Severity = "error"  # the run will crash or train wrongly
WARNING: Severity = "warning"  # a setting is ignored or probably unintended
NOTE: Severity = "note"  # advice


@dataclass(frozen=True)
class Location:
    """A place in a file. Lines and columns count from 1; `width` characters of `source` are at fault."""

    file: str
    line: int = 1
    column: int = 1
    width: int = 1
    source: str = ""


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    message: str
    fix: str
    path: str = ""  # dotted key path; empty when no one key is at fault
    location: Location | None = None
    fixable: bool = False
