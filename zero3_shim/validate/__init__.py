"""Checks DeepSpeed and accelerate configs without importing either library."""

from collections.abc import Mapping
from typing import Any

from zero3_shim.findings import ERROR, Finding
from zero3_shim.validate.config import Config
from zero3_shim.validate.job import Frontend, Job, installed
from zero3_shim.validate.rules import RULES


def check_live(config: Mapping[str, Any], training_args: Mapping[str, Any] | None = None) -> list[Finding]:
    """The faults that must stop a run on the installed DeepSpeed, and that it would not itself refuse at start-up.

    An "auto" still in `config` counts as unknown, so call again once accelerate has filled it. Pass
    `vars(training_arguments)` under the Trainer, whose learning-rate schedule is not in the config.
    """
    frontend: Frontend = "accelerate" if training_args is None else "trainer"
    job = Job(frontend, installed("deepspeed"), args=training_args or {}, running=True)
    rules = [rule for rule in RULES.values() if rule.stops_live_run and rule.applies_to(job)]
    findings = [rule.finding(problem) for rule in rules for problem in rule.check(Config(config, job))]
    return [finding for finding in findings if finding.severity == ERROR]
