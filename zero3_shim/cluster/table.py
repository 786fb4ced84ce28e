"""The cluster check's report: one table, then what to do about each row that is not in order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from zero3_shim.findings import Finding, Severity, render
from zero3_shim.nodes.place import Place
from zero3_shim.terminal import aligned, printable

_LONGEST_VALUE = 60
_MOST_VALUES = 6


@dataclass
class Table:
    place: Place
    rows: list[tuple[str, str, str, str]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    def fine(self, check: str, value: str) -> None:
        self.rows.append((check, "ok", value, ""))

    def fault(
        self, check: str, value: str, odd: Mapping[int, str], severity: Severity, code: str, message: str, fix: str
    ) -> None:
        """`odd` says what is the matter with each odd rank."""
        groups = list(_grouped(odd).items())
        cells = [f"{self.place.name(ranks)}: {text}" for text, ranks in groups[:_MOST_VALUES]]
        cells += [f"and {len(groups) - _MOST_VALUES} more values"] * (len(groups) > _MOST_VALUES)
        self.rows.append((check, severity, value, "; ".join(cells)))
        self.findings.append(Finding(code, severity, f"{self.place.name(odd)}: {message}", fix, check))

    def compare(self, check: str, values: Mapping[int, str], severity: Severity, code: str, fix: str) -> None:
        usual, odd = self.split(values)
        if odd:
            others = ", ".join(map(_short, list(_grouped(odd))[:_MOST_VALUES]))
            message = f"{check} is {others}, but {_short(usual)} on {self.place.name(values.keys() - odd.keys())}"
            self.fault(check, usual, odd, severity, code, message, fix)
        else:
            self.fine(check, usual)

    def split(self, values: Mapping[int, str]) -> tuple[str, dict[int, str]]:
        """The value that most nodes have, with a tie going to the lowest rank; and the ranks that have another."""
        groups = _grouped(values)
        usual = max(groups, key=lambda value: (self.count_nodes(groups[value]), len(groups[value])))
        return usual, {rank: value for rank, value in values.items() if value != usual}

    def count_nodes(self, ranks: Iterable[int]) -> int:
        return len({self.place.node_of[rank] for rank in ranks})

    def __str__(self) -> str:
        rows = [("check", "result", "value", "odd one out"), *self.rows]
        cells = [
            [printable(text) for text in (check, result, _short(value), odd)] for check, result, value, odd in rows
        ]
        return "\n".join(aligned(cells)) + "\n\n" + render(self.findings)


def _grouped(values: Mapping[int, str]) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for rank in sorted(values):
        groups.setdefault(values[rank], []).append(rank)
    return groups


def _short(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE - 3]}..."
