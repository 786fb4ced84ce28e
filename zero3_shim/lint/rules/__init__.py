"""Every rule, by topic, in the order of the rules page."""

from zero3_shim.lint.rule import Rule
from zero3_shim.lint.rules import offload_faults, syntax

TOPICS = {"Offload: faults of particular releases": offload_faults, "Syntax": syntax}
RULES = {rule.code: rule for topic in TOPICS.values() for rule in vars(topic).values() if isinstance(rule, Rule)}
