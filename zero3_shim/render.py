"""Findings as text for people, as annotations for GitHub Actions, and as JSON."""

import json
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence

from zero3_shim.findings import ERROR, NOTE, WARNING, Finding, Location

_WIDTH = 120
_SOURCE_WIDTH = 100


def render(findings: Sequence[Finding], output_format: str = "text") -> str:
    """The whole report, ready to write. `output_format` is one of FORMATS."""
    return FORMATS[output_format](findings)


def exit_code(findings: Sequence[Finding], strict: bool = False) -> int:
    failing = (ERROR, WARNING) if strict else (ERROR,)
    return int(any(finding.severity in failing for finding in findings))


def printable(text: str) -> str:
    """Spells out control characters, so that text from a user's file cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def describe(finding: Finding) -> str:
    """One finding as text, with its source line if it has one."""
    place = finding.location
    prefix = f"{place.file}:{place.line}:{place.column}: " if place else ""
    lines = [printable(f"{prefix}{finding.severity}[{finding.code}]{' [*]' * finding.fixable} {finding.message}")]
    gutter = " " * len(str(place.line)) if place else " "
    if place and place.source.strip():
        source, marks = _excerpt(place)
        lines += [f"{gutter} |", f"{place.line} | {source}", f"{gutter} | {marks}"]
    lines += textwrap.wrap(
        printable(finding.fix),
        _WIDTH,
        initial_indent=f"{gutter} = fix: ",
        subsequent_indent=f"{gutter}        ",
        break_long_words=False,
        break_on_hyphens=False,
    )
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
        {
            "file": finding.location.file if finding.location else None,
            "line": finding.location.line if finding.location else None,
            "column": finding.location.column if finding.location else None,
            "code": finding.code,
            "severity": finding.severity,
            "path": finding.path,
            "message": finding.message,
            "fix": finding.fix,
        }
        for finding in findings
    ]
    return json.dumps({"findings": records}, indent=2) + "\n"


FORMATS: dict[str, Callable[[Sequence[Finding]], str]] = {"text": _as_text, "github": _as_github, "json": _as_json}
