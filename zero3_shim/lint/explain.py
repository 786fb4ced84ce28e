"""A rule's entry, as `--explain` prints it and as the rules page holds it."""

from zero3_shim.lint.examples import describe
from zero3_shim.lint.job import FRONTENDS
from zero3_shim.lint.rule import Rule
from zero3_shim.lint.schema import releases


def explain(rule: Rule) -> str:
    scope = [rule.severity.capitalize(), _releases(rule)]
    if rule.frontends != FRONTENDS:
        scope.append(f"front end: {', '.join(rule.frontends)}")
    if rule.stops_live_run:
        scope.append("also checked by `patch`")
    wrong, right = (describe(rule, example) for example in (rule.failing, rule.passing))
    return (
        f"### {rule.code}\n\n{'; '.join(scope)}.\n\n{rule.explanation}\n\n"
        f"Reported:\n\n```\n{wrong}\n```\n\nAccepted:\n\n```\n{right}\n```\n"
    )


def _releases(rule: Rule) -> str:
    first = ".".join(map(str, rule.since)) if rule.since else None
    last = max(release for release in releases() if release < rule.before) if rule.before else None
    if first and last:
        return f"DeepSpeed {first} to {last}"
    return f"DeepSpeed {first} and later" if first else f"DeepSpeed up to {last}" if last else "every DeepSpeed"
