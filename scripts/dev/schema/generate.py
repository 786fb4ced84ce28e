"""Writes zero3_shim/validate/schema.json from the source of every DeepSpeed release since 0.9.0.

Usage: python scripts/dev/schema/generate.py CACHE_FOLDER
"""

import argparse
import ast
import json
from pathlib import Path
from typing import Any

from config_keys import KeyFinder
from deepspeed_releases import fetch_releases
from release_source import Source, methods

SCHEMA = Path(__file__).parents[3] / "zero3_shim" / "validate" / "schema.json"
OPTIMIZER_CLASSES = {
    "DeepSpeedCPUAdam": "adam",
    "FusedAdam": "adam",
    "DeepSpeedCPUAdagrad": "adagrad",
    "FusedLamb": "lamb",
    "DeepSpeedCPULion": "lion",
    "FusedLion": "lion",
}


def describe(root: Path) -> dict[str, dict[str, Any]]:
    """One release's keys, its optimizer types, and the parameters of its optimizers and schedulers."""
    source = Source(root)
    config = source.module("deepspeed/runtime/config")
    schedules = source.module("deepspeed/runtime/lr_schedules")
    assert config and schedules
    classes = {name: source.module(f"deepspeed/ops/{folder}") for name, folder in OPTIMIZER_CLASSES.items()}
    classes |= dict.fromkeys(schedules.constant(ast.Name("VALID_LR_SCHEDULES")), schedules)
    signatures = {}
    for name, module in classes.items():
        if module and (found := module.find(name)) and isinstance(found.node, ast.ClassDef):
            arguments = methods(found.node)["__init__"].args
            names = [argument.arg for argument in arguments.args[2:]]  # after self and what is optimized
            signatures[name] = {"accepted": names, "required": names[: len(names) - len(arguments.defaults)]}
    return {
        "keys": {".".join(path): dict(sorted(spec.items())) for path, spec in KeyFinder(source).keys.items()},
        "optimizers": dict.fromkeys(config.constant(ast.Name("DEEPSPEED_OPTIMIZERS")), True),
        "signatures": signatures,
    }


def changes(releases: dict[str, dict[str, Any]], name: str) -> dict[str, Any]:
    """An entry's value at each release that changed it; None where it went away."""
    history, previous = {}, None
    for version, entries in releases.items():
        if entries.get(name) != previous:
            previous = history[version] = entries.get(name)
    return history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path, help="where the releases are unpacked, and kept for the next run")
    described = {str(version): describe(root) for version, root in fetch_releases(parser.parse_args().cache).items()}
    sections = [f'"releases":{json.dumps(list(described), separators=(",", ":"))}']
    for table in ("keys", "optimizers", "signatures"):
        releases = {version: tables[table] for version, tables in described.items()}
        names = sorted({name for entries in releases.values() for name in entries})
        # One entry a line, so that a new release makes a readable diff.
        lines = [f'"{name}":{json.dumps(changes(releases, name), separators=(",", ":"))}' for name in names]
        sections.append(f'"{table}":{{\n' + ",\n".join(lines) + "\n}")
    SCHEMA.write_text("{\n" + ",\n".join(sections) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
