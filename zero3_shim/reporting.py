"""What `patch` did to a model."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Entry:
    fix: str
    target: str
    action: str
    skipped: bool = False


@dataclass
class Report:
    """A sequence of entries, which prints as a table with one row for each run of like layers."""

    entries: list[Entry] = field(default_factory=list)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __repr__(self) -> str:
        if not self.entries:
            return "nothing to fix"
        counts = Counter(
            (entry.fix, re.sub(r"(?<![^.])\d+(?![^.])", "*", entry.target), "skipped: " * entry.skipped + entry.action)
            for entry in self.entries
        )
        rows = [("fix", "where", "change")]
        rows += [(fix, (where or "(model)") + f" (x{n})" * (n > 1), what) for (fix, where, what), n in counts.items()]
        fix_width, where_width = (max(len(row[column]) for row in rows) for column in (0, 1))
        return "\n".join(f"{fix:{fix_width}}  {where:{where_width}}  {what}" for fix, where, what in rows)

    def summary(self) -> str:
        counts = Counter(entry.fix for entry in self.entries if not entry.skipped)
        return ", ".join(f"{fix} ({count})" for fix, count in counts.items()) or "nothing to fix so far"
