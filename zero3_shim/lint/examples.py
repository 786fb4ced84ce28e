"""Turns a rule's example into files and a job, for `--explain`, the rules page and the tests."""

import json
from typing import Any

from zero3_shim.lint.config import ACCUMULATION, CLIPPING, GATHER_ON_SAVE, MICRO_BATCH, STAGE
from zero3_shim.lint.job import CURRENT, Job, Release
from zero3_shim.lint.rule import Example, Rule
from zero3_shim.lint.values import ABSENT, AUTO, nest

_HUGGING_FACE = {STAGE: 3, GATHER_ON_SAVE: True, MICRO_BATCH: AUTO, ACCUMULATION: AUTO, CLIPPING: AUTO}
_PLAIN = {STAGE: 3, MICRO_BATCH: 1, CLIPPING: 1.0, "optimizer.type": "AdamW", "optimizer.params.lr": 2e-5}
_LAUNCH = {"distributed_type": "DEEPSPEED", "num_processes": 1}


def files_of(rule: Rule, example: Example) -> dict[str, str]:
    """File names and their text. The first is the one to check."""
    if rule.subject == "launch":
        assert not isinstance(example.settings, str)
        files = {"accelerate.yaml": _as_yaml(nest({**_LAUNCH, **example.settings}))}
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


def describe(rule: Rule, example: Example) -> str:
    """The example in brief: only the settings that matter, after a comment with the options that do."""
    options = {
        "--frontend": example.frontend if example.frontend != "trainer" else None,
        "--deepspeed-version": example.deepspeed,
        "--transformers-version": example.transformers,
        "--world-size": example.world_size,
    }
    context = [f"{name} {value}" for name, value in options.items() if value]
    context += [f"--arg {name}={value}" for name, value in example.args.items()]
    context += [] if example.libaio else ["(libaio is not installed)"]
    if isinstance(example.settings, str):
        body = example.settings
    else:
        values = nest(example.settings)
        body = _as_yaml(values).rstrip() if rule.subject == "launch" else json.dumps(values)
        context += [f"(no {path})" for path, value in example.settings.items() if value is ABSENT]
    return f"# {' '.join(context)}\n{body}" if context else body


def _as_yaml(values: dict[str, Any]) -> str:
    import yaml

    return yaml.safe_dump(values, sort_keys=False)
