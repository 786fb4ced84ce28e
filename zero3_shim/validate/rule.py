"""A rule: a check with its code, severity, explanation and examples."""

import textwrap
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from zero3_shim.findings import Finding, Severity
from zero3_shim.validate.document import Document, Span
from zero3_shim.validate.edits import Edit
from zero3_shim.validate.job import FRONTENDS, Frontend, Job
from zero3_shim.validate.values import KeyPath, key_path

# What a check is given: a Config, a file's Text, or an accelerate YAML's Launch.
Subject = Literal["config", "text", "launch"]
# Changes to a sound file, by dotted key path; or a whole file's text.
Settings = Mapping[str, Any] | str


class Text(NamedTuple):
    document: Document
    job: Job


@dataclass(frozen=True)
class Problem:
    """What a check yields. `edit` is given only when it leaves the training as the user meant it."""

    path: str | KeyPath
    message: str
    fix: str
    edit: Edit | None = None
    span: Span | None = None  # the offsets at fault, where no key marks the place
    severity: Severity | None = None  # in place of the rule's, where this job makes the fault milder or less sure


@dataclass(frozen=True)
class Example:
    settings: Settings
    frontend: Frontend = "trainer"
    deepspeed: str | None = None
    transformers: str | None = None
    world_size: int | None = None
    args: Mapping[str, Any] = field(default_factory=dict)
    pointed_at: Mapping[str, Any] | None = None  # settings of the ds.json beside an accelerate YAML
    libaio: bool = True


@dataclass(frozen=True)
class Rule:
    """`symptom` is a piece of the message that the unchecked run dies with; the tests hold the libraries to it."""

    check: Callable[[Any], Iterator[Problem]]
    severity: Severity
    failing: Example
    passing: Example
    subject: Subject
    symptom: str | None
    since: tuple[int, int, int] | None
    before: tuple[int, int, int] | None
    frontends: tuple[Frontend, ...]
    stops_live_run: bool

    @property
    def code(self) -> str:
        return self.check.__name__.replace("_", "-")

    @property
    def explanation(self) -> str:
        summary, _, rest = (self.check.__doc__ or "").partition("\n")
        return f"{summary}\n{textwrap.dedent(rest)}".strip()

    def finding(self, problem: Problem) -> Finding:
        path = ".".join(key_path(problem.path))
        return Finding(self.code, problem.severity or self.severity, problem.message, problem.fix, path)

    def applies_to(self, job: Job) -> bool:
        return (
            job.frontend in self.frontends
            and (self.since is None or job.deepspeed >= self.since)
            and (self.before is None or job.deepspeed < self.before)
        )


def rule(
    severity: Severity,
    failing: Example,
    passing: Settings,
    *,
    passing_with: Mapping[str, Any] | None = None,
    subject: Subject = "config",
    symptom: str | None = None,
    since: tuple[int, int, int] | None = None,
    before: tuple[int, int, int] | None = None,
    frontends: tuple[Frontend, ...] = FRONTENDS,
    stops_live_run: bool = False,
) -> Callable[[Callable[[Any], Iterator[Problem]]], Rule]:
    """Makes a rule of a check: its name is the code, and its docstring the explanation.

    `passing` and `passing_with` (other fields of an Example) are what must change in the failing example.
    `since` and `before` bound the DeepSpeed releases that have the fault.
    """
    if not isinstance(passing, str) and not isinstance(failing.settings, str):
        passing = {**failing.settings, **passing}
    mended = replace(failing, settings=passing, **passing_with or {})
    return lambda check: Rule(
        check, severity, failing, mended, subject, symptom, since, before, frontends, stops_live_run
    )
