"""The generated schema, and the rules that read it, against the installed DeepSpeed's own parser."""

import dataclasses
import json

import pytest
from checking import PLAIN, saved
from deepspeed.runtime.config import DeepSpeedConfig
from harness import needs

from zero3_shim.validate.checker import Checker
from zero3_shim.validate.job import Job, installed
from zero3_shim.validate.rules.accelerate import BLOCK_KEYS, TOP_LEVEL_KEYS
from zero3_shim.validate.schema import schema_of
from zero3_shim.validate.values import nest

pytestmark = pytest.mark.stacks

JOB = Job("deepspeed", installed("deepspeed"))
KEYS = schema_of(JOB.deepspeed).keys
VALUES = [None, True, 0, 1, 2, -1, 0.5, 4.0, 1e20, "2", "5e8", "false", "text", "auto", [], [1], {}, {"x": 1}]
SCHEMA_RULES = {"unknown-key", "misplaced-key", "removed-key", "key-too-new", "wrong-type", "invalid-value"}
SCHEMA_RULES |= {"not-an-integer", "quoted-value"}


def disagreements(folder, paths):
    """Settings that the validator calls errors and DeepSpeed accepts, and the reverse."""
    false_errors, misses = [], []
    for path in paths:
        for value in VALUES:
            values = nest({**PLAIN, "zero_optimization.stage": 3, ".".join(path): value})
            file = saved(folder, json.dumps(values))
            errors = {finding.code for finding in Checker(JOB).check(str(file)) if finding.severity == "error"}
            try:
                DeepSpeedConfig(values)
            except Exception:
                misses += [] if errors else [(".".join(path), value)]
            else:
                false_errors += [(".".join(path), value)] if errors & SCHEMA_RULES else []
    return false_errors, misses


def test_zero_and_precision_keys_are_errors_exactly_where_deepspeed_refuses_them(tmp_path):
    paths = [path for path, key in KEYS.items() if key.checked and path[0] in ("zero_optimization", "fp16", "bf16")]
    paths = [path for path in paths if path[1:2] != ("leaf_module",) or len(path) == 2]  # list items are not checked
    assert len(paths) > 35
    assert disagreements(tmp_path, paths) == ([], [])


def test_other_checked_keys_and_blocks_give_no_false_error(tmp_path):
    others = [path for path in KEYS if path[0] not in ("zero_optimization", "fp16", "bf16", "optimizer", "scheduler")]
    paths = [path for path in others if KEYS[path].checked or KEYS[path].refused or KEYS[path].type == "object"]
    assert disagreements(tmp_path, paths)[0] == []


@needs(accelerate="==1.16.0")
def test_accelerate_s_keys():
    from accelerate.commands.config.config_args import ClusterConfig
    from accelerate.commands.launch import launch_command_parser

    assert set(TOP_LEVEL_KEYS) == {field.name for field in dataclasses.fields(ClusterConfig)}
    [group] = [group for group in launch_command_parser()._action_groups if "DeepSpeed" in group.title]
    assert set(BLOCK_KEYS) == {action.dest for action in group._group_actions}
