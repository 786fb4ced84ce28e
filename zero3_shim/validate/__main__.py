"""Checks DeepSpeed JSON and accelerate YAML configs before a job is launched."""

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from zero3_shim.findings import FORMATS, Finding, exit_code, render
from zero3_shim.terminal import counted, printable
from zero3_shim.validate.arguments import parse_argument, unread
from zero3_shim.validate.checker import Checker
from zero3_shim.validate.document import CannotCheck
from zero3_shim.validate.files import save
from zero3_shim.validate.job import FRONTENDS, Job, Release, has_libaio, installed
from zero3_shim.validate.rules import RULES
from zero3_shim.validate.values import closest

_COULD_NOT_RUN = 2


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if _launcher_rank(arguments) not in ("0", "-1"):
        return 0  # the launcher kills every rank when one fails, which would cut the report short
    parser = _parser()
    options = parser.parse_intermixed_args(arguments)
    if options.explain:
        from zero3_shim.validate.explain import explain

        print("\n".join(explain(RULES[code]) for code in options.explain), end="")
        return 0
    if not options.files:
        parser.error("name at least one file to check")
    for remark in filter(None, (unread(name) for name, _ in options.arg)):
        _say(remark)
    return _run(Checker(_job(options), options.ignore), options)


def _launcher_rank(arguments: list[str]) -> str:
    """RANK counts only under a launcher: a job script may set it for a whole node."""
    flags = [argument.partition("=")[2] for argument in arguments if argument.startswith("--local_rank=")]
    flags += [value for flag, value in pairwise(arguments) if flag == "--local_rank"]
    local_rank = flags[0] if flags else os.environ.get("LOCAL_RANK")
    return (os.environ.get("RANK") or "0") if local_rank == "0" else local_rank or "0"


def _job(options: argparse.Namespace) -> Job:
    return Job(
        options.frontend,
        options.deepspeed_version or installed("deepspeed"),
        options.transformers_version or installed("transformers"),
        options.accelerate_version or installed("accelerate"),
        options.world_size,
        dict(options.arg),
        libaio=has_libaio(),
    )


def _run(checker: Checker, options: argparse.Namespace) -> int:
    failures: dict[str, None] = {}
    findings: dict[Finding, None] = {}  # a JSON can be named and also pointed to

    def attempt(action: Callable[..., Any], *arguments: str) -> Any:
        try:
            return action(*arguments)
        except CannotCheck as error:
            failures[str(error)] = None

    if options.fix or options.diff:
        fixed = sum(attempt(checker.fix, file) or 0 for file in options.files)
        changes = checker.files.changes()
        if options.diff:
            _print_diff(changes)
            _say(f"--fix would make {counted(fixed, 'edit')}")
        elif changes:
            for file, _, text in changes:
                attempt(save, file, text)
            if not failures:
                _say(f"made {counted(fixed, 'edit')} in {', '.join(file for file, _, _ in changes)}")
        if options.diff or failures:
            checker = Checker(checker.job, checker.ignore)  # judge the files as they are on disk
    for file in options.files:
        findings |= dict.fromkeys(attempt(checker.check, file) or ())
    if not options.diff and (findings or not failures or options.format != "text"):
        print(render(list(findings), options.format), end="", flush=True)
    for failure in failures:
        _say(f"error: {failure}")
    return _COULD_NOT_RUN if failures else exit_code(list(findings), options.strict)


def _print_diff(changes: list[tuple[str, str, str]]) -> None:
    import difflib

    for file, old, new in changes:
        old_lines, new_lines = (re.findall(r".*\n|.+", text) for text in (old, new))
        for line in difflib.unified_diff(old_lines, new_lines, printable(file), printable(file)):
            if sys.stdout.isatty():  # in a pipe the diff stays exact, for `patch`
                line = "\t".join(map(printable, line.rstrip("\r\n").split("\t"))) + "\n"
            print(line, end="" if line.endswith("\n") else "\n\\ No newline at end of file\n")


def _say(message: str) -> None:
    print(f"zero3-shim: {printable(message)}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="zero3-shim validate",
        description=__doc__,
        epilog="Exit status: 0 with no errors, 1 with errors (or warnings, with --strict), 2 when it could not run.",
    )
    parser.add_argument("files", nargs="*", metavar="FILE", help="a DeepSpeed JSON or an accelerate YAML")
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    job = parser.add_argument_group("the job").add_argument
    job("--frontend", choices=FRONTENDS, default="trainer", help="what reads the config (default: trainer)")
    for library in ("deepspeed", "transformers", "accelerate"):
        job(f"--{library}-version", type=_checked(_version), metavar="VERSION", help="default: the installed one")
    job("--world-size", type=_checked(_world_size), metavar="N", help="GPUs in the whole job (default: unknown)")
    repeatable: dict[str, Any] = {"action": "append", "default": [], "metavar": "NAME=VALUE"}
    job("--arg", type=_checked(parse_argument), **repeatable, help="a TrainingArguments value; repeatable")
    report = parser.add_argument_group("the report").add_argument
    codes: dict[str, Any] = {"type": _checked(_codes), "action": "extend", "default": [], "metavar": "CODE"}
    report("--format", choices=list(FORMATS), default="text", help="default: text")
    report("--strict", action="store_true", help="fail on warnings too")
    report("--ignore", **codes, help="skip a rule; repeatable, or comma-separated")
    report("--explain", **codes, help="describe a rule, and check nothing")
    edit = parser.add_argument_group("edits that keep the training as it was meant").add_argument
    edit("--fix", action="store_true", help="make them, and report what is left")
    edit("--diff", action="store_true", help="print them in place of the report, and write nothing")
    return parser


def _checked(convert: Callable[[str], Any]) -> Callable[[str], Any]:
    """argparse hides the message of a ValueError."""

    def checked(text: str) -> Any:
        try:
            return convert(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return checked


def _version(text: str) -> Release:
    try:
        return Release.parse(text)
    except ValueError:
        raise ValueError(f"{text!r} is not a version, such as 0.14.2") from None


def _world_size(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise ValueError(f"{text!r} is not a number of GPUs")
    return int(text)


def _codes(text: str) -> list[str]:
    codes = [code.strip().lower() for code in text.split(",")]
    for code in codes:
        if code not in RULES:
            guess = closest(code, RULES)
            raise ValueError(f"there is no rule called {code!r}" + (f"; did you mean {guess}?" if guess else ""))
    return codes


if __name__ == "__main__":
    sys.exit(main())
