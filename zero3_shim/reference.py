"""`zero3-shim config NAME`: prints a reference config."""

import argparse
import sys
from collections.abc import Sequence
from importlib.resources import files


def main(argv: Sequence[str] | None = None) -> int:
    shipped = [file for file in files("zero3_shim.configs").iterdir() if file.name.endswith((".json", ".yaml"))]
    by_name = {file.name.rpartition(".")[0]: file for file in shipped}
    names = ", ".join(sorted(by_name))
    parser = argparse.ArgumentParser(prog="zero3-shim config", description="Print a reference config.")
    parser.add_argument("name", metavar="NAME", help=f"one of {names}")
    name = parser.parse_args(argv).name.removesuffix(".json").removesuffix(".yaml")
    if name not in by_name:
        parser.error(f"there is no config called {name!r}; choose from {names}")
    sys.stdout.write(by_name[name].read_text(encoding="utf-8"))
    return 0
