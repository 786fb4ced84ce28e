"""Writes docs/rules.md from the rules themselves. Usage: python scripts/schema/rules_page.py"""

from pathlib import Path

from zero3_shim.lint.explain import explain
from zero3_shim.lint.rules import TOPICS

PAGE = Path(__file__).parents[2] / "docs" / "rules.md"
_HEAD = """\
# Validator rules

<!-- Written by scripts/schema/rules_page.py. Edit the rules in zero3_shim/lint/rules. -->

`zero3-shim validate --explain CODE` prints one entry, and `--ignore CODE` skips one rule. The severity shown is the
rule's highest; its entry says where it is lower. Each example shows only what differs from a sound ZeRO-3 config.
See [the validator](validator.md) for the command, and for how the rules are confirmed.
"""


def page() -> str:
    rows = [
        f"| [{rule.code}](#{rule.code}) | {rule.severity} | {rule.explanation.splitlines()[0]} |"
        for rules in TOPICS.values()
        for rule in rules
    ]
    sections = [f"## {title}\n\n" + "\n".join(map(explain, rules)) for title, rules in TOPICS.items()]
    return "\n".join([_HEAD, "| Code | Severity | Fault |", "|---|---|---|", *rows, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
