"""Turns a rule's example into files and a job, to run it."""

import json

import yaml

from zero3_shim.validate.config import ACCUMULATION, CLIPPING, GATHER_ON_SAVE, MICRO_BATCH, STAGE
from zero3_shim.validate.job import CURRENT, Job, Release
from zero3_shim.validate.rule import Example, Rule
from zero3_shim.validate.values import AUTO, nest

_HUGGING_FACE = {STAGE: 3, GATHER_ON_SAVE: True, MICRO_BATCH: AUTO, ACCUMULATION: AUTO, CLIPPING: AUTO}
_PLAIN = {STAGE: 3, MICRO_BATCH: 1, CLIPPING: 1.0, "optimizer.type": "AdamW", "optimizer.params.lr": 2e-5}
_LAUNCH = {"distributed_type": "DEEPSPEED", "num_processes": 1}


def files_of(rule: Rule, example: Example) -> dict[str, str]:
    """File names and their text. The first is the one to check."""
    if rule.subject == "launch":
        assert not isinstance(example.settings, str)
        files = {"accelerate.yaml": yaml.safe_dump(nest({**_LAUNCH, **example.settings}), sort_keys=False)}
        if example.pointed_at is not None:
            files["ds.json"] = json.dumps(nest({**_HUGGING_FACE, **example.pointed_at}), indent=2)
        return files
    if isinstance(example.settings, str):
        return {"ds.json": example.settings}
    sound = _PLAIN if example.frontend == "deepspeed" else _HUGGING_FACE
    return {"ds.json": json.dumps(nest({**sound, **example.settings}), indent=2)}


def job_of(example: Example) -> Job:
    return Job(
        example.frontend,
        Release.parse(example.deepspeed) if example.deepspeed else CURRENT["deepspeed"],
        Release.parse(example.transformers) if example.transformers else CURRENT["transformers"],
        world_size=example.world_size,
        args=example.args,
        libaio=example.libaio,
    )
