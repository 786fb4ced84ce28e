"""The `zero3-shim` command: hands each subcommand to the module that implements it."""

import argparse
import importlib
import sys
from collections.abc import Sequence

# Imported on use: `validate` must answer without the seconds that torch takes to import.
COMMANDS = {
    "validate": ("zero3_shim.validate", "check DeepSpeed and accelerate configs"),
    "cluster": ("zero3_shim.cluster", "check that the nodes of a job agree and can talk"),
    "rehearse": ("zero3_shim.rehearse", "run a small copy of a job under ZeRO-3, with no GPU"),
    "config": ("zero3_shim.reference", "print a reference config"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="zero3-shim", description="Tools for fine-tuning under DeepSpeed ZeRO-3.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(arguments[:1]).command]
    return importlib.import_module(module).main(arguments[1:])
