"""Stops a run whose live config would crash at its first step, or train wrongly, on the installed DeepSpeed.

Symptom: for one, a device mismatch in `unscale_and_clip_grads` under optimizer offload on 0.14.1 and 0.14.2.
The faults and their messages are the validator's.
"""

from collections.abc import Iterator

from zero3_shim.compat import engines
from zero3_shim.compat.pretrained import announced_config
from zero3_shim.plans import Change, Moment, Target, refusal
from zero3_shim.validate import check_live


def plan(target: Target) -> Iterator[Change]:
    # Once TrainingArguments exist, there is no need to wait for the engine.
    config = announced_config() if target.moment is Moment.PATCH else engines.as_written(target.config)
    for finding in check_live(config) if config else ():
        yield refusal("", ValueError(f"zero3_shim: {finding.code} {finding.path}: {finding.message} {finding.fix}"))
