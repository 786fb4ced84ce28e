"""What a check reports, and how it is shown: as text for people, as annotations for GitHub Actions, and as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from zero3_shim.terminal import counted, printable

Severity = Literal["error", "warning", "note"]

ERROR: Severity = "error"  # the run will crash or train wrongly
WARNING: Severity = "warning"  # a setting is ignored or probably unintended
NOTE: Severity = "note"  # advice

_WIDTH = 120
_SOURCE_WIDTH = 100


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


def render(findings: Sequence[Finding], output_format: str = "text") -> str:
    """The whole report, ready to write. `output_format` is one of FORMATS."""
    return FORMATS[output_format](findings)


def exit_code(findings: Sequence[Finding], strict: bool = False) -> int:
    failing = (ERROR, WARNING) if strict else (ERROR,)
    return int(any(finding.severity in failing for finding in findings))


def describe(finding: Finding) -> str:
    """One finding as text, with its source line if it has one."""
    place = finding.location
    prefix = f"{place.file}:{place.line}:{place.column}: " if place else ""
    lines = [printable(f"{prefix}{finding.severity}[{finding.code}]{' [*]' * finding.fixable} {finding.message}")]
    gutter = " " * len(str(place.line)) if place else " "
    if place and place.source.strip():
        source, marks = _excerpt(place)
        lines += [f"{gutter} |", f"{place.line} | {source}", f"{gutter} | {marks}"]
    wrapper = textwrap.TextWrapper(_WIDTH, break_long_words=False, break_on_hyphens=False)
    wrapper.initial_indent, wrapper.subsequent_indent = f"{gutter} = fix: ", f"{gutter}        "
    lines += wrapper.wrap(printable(finding.fix))
    return "\n".join(lines)


def _excerpt(place: Location) -> tuple[str, str]:
    """The part of the source line around the fault, and the carets that go under it."""
    start = place.column - 1
    left = 0 if start < _SOURCE_WIDTH - 20 else start - 20
    right = left + _SOURCE_WIDTH
    end = min(start + place.width, right)
    before, fault, after = (
        printable(place.source[low:high].replace("\t", "    "))
        for low, high in ((left, start), (start, end), (end, right))
    )
    before = "..." * (left > 0) + before
    after += "..." * (len(place.source) > right)
    return before + fault + after, " " * len(before) + "^" * max(len(fault), 1)


def _as_text(findings: Sequence[Finding]) -> str:
    if not findings:
        return "All checks passed.\n"
    counts = Counter(finding.severity for finding in findings)
    summary = f"Found {', '.join(counted(counts[kind], kind) for kind in (ERROR, WARNING, NOTE) if counts[kind])}."
    if fixable := sum(finding.fixable for finding in findings):
        summary += f"\n[*] {fixable} fixable with --fix."
    return "\n\n".join([*map(describe, findings), summary]) + "\n"


def _as_github(findings: Sequence[Finding]) -> str:
    lines = []
    for finding in findings:
        properties = {"title": finding.code}
        if place := finding.location:
            properties = {"file": place.file, "line": str(place.line), "col": str(place.column), **properties}
        settings = ",".join(f"{name}={_github_escape(value, '%:,')}" for name, value in properties.items())
        body = "%0A".join(_github_escape(text, "%") for text in (finding.message, finding.fix))
        lines.append(f"::{'notice' if finding.severity == NOTE else finding.severity} {settings}::{body}\n")
    return "".join(lines)


def _github_escape(text: str, special: str) -> str:
    return printable(text).translate({ord(char): f"%{ord(char):02X}" for char in special})


def _as_json(findings: Sequence[Finding]) -> str:
    records = [
        {key: getattr(finding.location, key, None) for key in ("file", "line", "column")}
        | {key: getattr(finding, key) for key in ("code", "severity", "path", "message", "fix")}
        for finding in findings
    ]
    return json.dumps({"findings": records}, indent=2) + "\n"


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {"text": _as_text, "github": _as_github, "json": _as_json}
