"""Runs the rules over files, and applies their edits."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from zero3_shim.findings import Finding
from zero3_shim.validate import edits
from zero3_shim.validate.config import Config
from zero3_shim.validate.document import Document
from zero3_shim.validate.files import Files, is_yaml, parse
from zero3_shim.validate.job import Job
from zero3_shim.validate.launch import Launch, is_launch_config, respell
from zero3_shim.validate.rule import Problem, Rule, Subject, Text
from zero3_shim.validate.rules import RULES
from zero3_shim.validate.values import key_path

_MAX_PASSES = 50


class _Result(NamedTuple):
    finding: Finding
    document: Document
    splices: list[edits.Splice]


@dataclass
class Checker:
    job: Job
    ignore: Collection[str] = ()
    files: Files = field(default_factory=Files)

    def check(self, file: str) -> list[Finding]:
        """The findings in a file and in the one that it points to. Raises CannotCheck."""
        return [result.finding for result in self._results(file)]

    def fix(self, file: str) -> int:
        """Makes the safe edits in `self.files`, again while one uncovers another, and returns their number."""
        total = 0
        for _ in range(_MAX_PASSES):
            fixable = [result for result in self._results(file) if result.splices]
            if not fixable:
                break
            document = fixable[0].document
            text, count = edits.apply(document.text, [r.splices for r in fixable if r.document is document])
            if text == document.text or parse(document.file, text).fault:
                break
            self.files.update(document.file, text)
            total += count
        return total

    def _results(self, file: str) -> list[_Result]:
        document = self.files.open(file)
        if not is_launch_config(document):
            return self._config_results(document, self.job)
        launch = Launch(document, self.job)
        results = self._place(document, self._problems("text", Text(document, launch.job), launch.job))
        if document.fault:
            return results
        results += self._place(document, self._problems("launch", launch, launch.job))
        if launch.config_file:
            return _in_order(results) + self._config_results(self.files.open(launch.config_file), launch.job)
        if launch.has_inline_config:
            results += self._place(document, self._inline_problems(launch))
        return _in_order(results)

    def _config_results(self, document: Document, job: Job) -> list[_Result]:
        problems = list(self._problems("text", Text(document, job), job))
        if not document.fault:
            problems += self._problems("config", Config(document.values, job), job)
        return _in_order(self._place(document, problems))

    def _inline_problems(self, launch: Launch) -> Iterator[tuple[Rule, Problem]]:
        """What the rules say of the config that accelerate builds, moved to the YAML keys that it came from."""
        for rule, problem in self._problems("config", Config(launch.inline_config(), launch.job), launch.job):
            if path := launch.source_of(key_path(problem.path)):
                message, fix = (respell(text, path[-1]) for text in (problem.message, problem.fix))
                yield rule, replace(problem, path=path, message=message, fix=fix, edit=None)

    def _problems(self, kind: Subject, subject: Any, job: Job) -> Iterator[tuple[Rule, Problem]]:
        for code, rule in RULES.items():
            if rule.subject == kind and code not in self.ignore and rule.applies_to(job):
                yield from ((rule, problem) for problem in rule.check(subject))

    def _place(self, document: Document, problems: Iterable[tuple[Rule, Problem]]) -> list[_Result]:
        # With a key given twice, an edit to one copy could bring the other into force.
        editable = not is_yaml(document.file) and all(quirk.kind != "duplicate" for quirk in document.quirks)
        results = []
        for rule, problem in problems:
            path = key_path(problem.path)
            splices = edits.splices(document, path, problem.edit) if editable and problem.edit is not None else []
            location = document.locate(problem.span or document.span_of(path))
            finding = replace(rule.finding(problem), location=location, fixable=bool(splices))
            results.append(_Result(finding, document, splices))
        return results


def _in_order(results: list[_Result]) -> list[_Result]:
    def position(result: _Result) -> tuple[int, int]:
        assert result.finding.location
        return result.finding.location.line, result.finding.location.column

    return sorted(results, key=position)
