"""Writes docs/rules.md from the rules themselves. Usage: python scripts/dev/schema/rules_page.py"""

from pathlib import Path

from zero3_shim.validate.explain import explain
from zero3_shim.validate.rule import Rule
from zero3_shim.validate.rules import RULES

PAGE = Path(__file__).parents[3] / "docs" / "rules.md"
_HEAD = """\
# Validator rules

<!-- Written by scripts/dev/schema/rules_page.py. Edit the rules in zero3_shim/validate/rules. -->

`zero3-shim validate --explain CODE` prints one entry, and `--ignore CODE` skips one rule. The severity shown is the
rule's highest; its entry says where it is lower. Each example shows only what differs from a sound ZeRO-3 config.
See [the validator](validator.md) for the command, and for how the rules are confirmed.
"""
_TITLES = {
    "offload": "Offload",
    "offload_faults": "Offload faults of particular releases",
    "nvme": "NVMe",
    "offload_variants": "Partial offload, SuperOffload, ZenFlow and Reflow",
    "zero": "Stage, saving and precision",
    "batch": "Batch size",
    "optimizer": "Optimizer",
    "scheduler": "Scheduler",
    "trainer": "TrainingArguments",
    "auto": "Automatic values",
    "keys": "Keys",
    "types": "Values",
    "syntax": "Syntax",
    "accelerate": "accelerate's YAML",
}


def page() -> str:
    topics: dict[str, list[Rule]] = {}
    for rule in RULES.values():
        topics.setdefault(_TITLES[rule.check.__module__.rpartition(".")[2]], []).append(rule)
    rows = [
        f"| [{rule.code}](#{rule.code}) | {rule.severity} | {rule.explanation.splitlines()[0]} |"
        for rules in topics.values()
        for rule in rules
    ]
    sections = [f"## {title}\n\n" + "\n".join(map(explain, rules)) for title, rules in topics.items()]
    return "\n".join([_HEAD, "| Code | Severity | Fault |", "|---|---|---|", *rows, "", *sections])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
