"""A rule's entry, as `--explain` prints it and as the rules page holds it."""

import json

import yaml

from zero3_shim.validate.job import FRONTENDS
from zero3_shim.validate.rule import Example, Rule
from zero3_shim.validate.schema import releases
from zero3_shim.validate.values import ABSENT, nest


def explain(rule: Rule) -> str:
    scope = [rule.severity.capitalize(), _releases(rule)]
    if rule.frontends != FRONTENDS:
        scope.append(f"front end: {', '.join(rule.frontends)}")
    if rule.stops_live_run:
        scope.append("also checked by `patch`")
    wrong, right = (_in_brief(rule, example) for example in (rule.failing, rule.passing))
    return (
        f"### {rule.code}\n\n{'; '.join(scope)}.\n\n{rule.explanation}\n\n"
        f"Reported:\n\n```\n{wrong}\n```\n\nAccepted:\n\n```\n{right}\n```\n"
    )


def _in_brief(rule: Rule, example: Example) -> str:
    """Only the settings that matter, after a comment with the options that do."""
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
        body = yaml.safe_dump(values, sort_keys=False).rstrip() if rule.subject == "launch" else json.dumps(values)
        context += [f"(no {path})" for path, value in example.settings.items() if value is ABSENT]
    return f"# {' '.join(context)}\n{body}" if context else body


def _releases(rule: Rule) -> str:
    first = ".".join(map(str, rule.since)) if rule.since else None
    last = max(release for release in releases() if release < rule.before) if rule.before else None
    if first and last:
        return f"DeepSpeed {first} to {last}"
    return f"DeepSpeed {first} and later" if first else f"DeepSpeed up to {last}" if last else "every DeepSpeed"
