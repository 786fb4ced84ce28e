"""`python scripts/dev/sweep`: rehearses every architecture in transformers and writes the table."""

import argparse
import json
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import compatibility

from zero3_shim.rehearse import ds_config, process
from zero3_shim.rehearse.subject import TASKS, CannotRehearse, class_names, first_line, from_name

HEADS = ("image-text", "seq2seq", "masked", "causal", "sequence-classification")
CONFIG = {
    "zero_optimization": {"stage": 3, "overlap_comm": True, "stage3_gather_16bit_weights_on_model_save": True},
    "gradient_clipping": 0,
}
_TIMEOUT = 180


def architectures(task: str | None = None) -> list[str]:
    return sorted({model_type for head in ([task] if task else HEADS) for model_type in class_names(head)})


def rehearse(name: str, folder: Path, options: argparse.Namespace) -> dict[str, Any]:
    """One row of the table. The small model, the plain run and finished columns are taken from `folder`."""
    from zero3_shim.rehearse import plain, staging, verdicts

    folder.mkdir(parents=True, exist_ok=True)
    row_file, plain_file, log = folder / "row.json", folder / "plain.pickle", folder / "log.txt"
    row = json.loads(row_file.read_text()) if row_file.exists() and "plain" not in options.redo else {"name": name}
    runs = [run for run in options.runs if _is_due(row, run, options)]
    if "reason" in row or not runs:
        return row
    settings = ds_config.adapt(ds_config.read(options.config) if options.config else CONFIG, options.precision, 2)
    choices = {key: getattr(options, key) for key in ("lora", "gradient_checkpointing", "stock_load")}
    try:
        subject = from_name(name, options.task, trust_remote_code=False)
        miniature, reference = pickle.loads(plain_file.read_bytes()) if "task" in row else (None, None)
        miniature = miniature or staging.miniature_of(subject, folder, log)
        job = staging.Job(folder, settings, miniature.inputs.batch, subject.model_class, **choices)
        if not reference:
            reference = staging.reference_for(job, options.stages, log)
            plain_file.write_bytes(pickle.dumps((miniature, reference)))
    except CannotRehearse as error:
        row["reason"] = str(error)
    else:
        notes = miniature.notes + plain.caveats(job, reference)
        row |= {"task": subject.task, "notes": notes, "fails_plainly": reference.errors}
        for run in runs:
            found = verdicts.zero3_verdicts(job, reference, run == "patched", options.stages, log, _TIMEOUT)
            row[run] = {stage: asdict(verdict) for stage, verdict in found}
    row_file.with_suffix(".partial").write_text(json.dumps(row, indent=1))
    row_file.with_suffix(".partial").replace(row_file)
    return row


def _is_due(row: dict[str, Any], run: str, options: argparse.Namespace) -> bool:
    if run not in row:
        return True
    return run in options.redo and not (options.failed and not compatibility.first_fault(row[run]))


def _worker(name: str, folder: Path, options: argparse.Namespace) -> None:
    """Each architecture is imported in a process of its own, which its ranks are forked from."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    started = time.monotonic()
    try:
        outcome = compatibility.in_brief(rehearse(name, folder, options))
    except KeyboardInterrupt:
        return
    except Exception as error:
        outcome = f"the sweep itself failed: {type(error).__name__}: {first_line(error)}"
    print(f"{name} ({time.monotonic() - started:.1f} s): {outcome}", file=sys.stderr, flush=True)


def _in_parallel(names: Sequence[str], work: Path, options: argparse.Namespace) -> None:
    waiting = list(reversed(names))
    running: dict[Any, Any] = {}
    try:
        while waiting or running:
            while waiting and len(running) < options.jobs:
                name = waiting.pop()
                worker = multiprocessing.get_context("fork").Process(target=_worker, args=(name, work / name, options))
                worker.start()
                running[worker.sentinel] = worker
            for sentinel in wait(list(running)):
                running.pop(sentinel).join()
    finally:
        for worker in running.values():
            worker.terminate()
            worker.join()


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    def listed(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(prog="python scripts/dev/sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="MODEL_TYPE", help="default: all")
    add("--work", type=Path, default=Path("build/sweep"), help="keeps results, so that a second run resumes")
    add("--table", type=Path, metavar="FILE", help="the Markdown file to write")
    add("--runs", type=listed, default=["stock", "patched"], help="default: stock,patched")
    add("--redo", type=listed, default=[], help="runs to repeat although they are done: plain, stock, patched")
    add("--failed", action="store_true", help="with --redo, repeat only what did not match")
    add("--all-stages", action="store_true", help="go on from load and train to evaluate, generate, save and resume")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="architectures at a time")
    add("--task", choices=TASKS, help="default: the first that it has of " + ", ".join(HEADS))
    add("--config", metavar="FILE", help="default: stage 3 with no offload")
    add("--precision", choices=("fp32", "bf16", "fp16"))
    for switch in ("--lora", "--gradient-checkpointing", "--stock-load"):
        add(switch, action="store_true", help="as for zero3-shim rehearse")
    options = parser.parse_args(argv)
    if not {*options.runs} <= {"stock", "patched"} or not {*options.redo} <= {"plain", "stock", "patched"}:
        parser.error("--runs takes stock and patched; --redo takes those and plain")
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def main(argv: Sequence[str] | None = None) -> int:
    """0 if every architecture that trains plainly matches when patched."""
    options = _parse(argv)
    try:
        with process.commanding():
            process.preload()
            from zero3_shim.rehearse.job import STAGES

            options.stages = STAGES if options.all_stages else STAGES[:2]
            names = options.names or architectures(options.task)
            if unknown := sorted(set(names) - set(architectures(options.task))):
                raise CannotRehearse(f"transformers has no such head for: {', '.join(unknown)}")
            work = options.work / _variant(options)
            _in_parallel(names, work, options)
    except CannotRehearse as error:
        print(f"sweep: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    files = {name: work / name / "row.json" for name in names}
    rows = [json.loads(file.read_text()) for file in files.values() if file.exists()]
    if options.table:
        options.table.write_text(compatibility.page(rows, options.stages))
    print(compatibility.totals(rows))
    return int(len(rows) < len(names) or any(compatibility.first_fault(row.get("patched", {})) for row in rows))


def _variant(options: argparse.Namespace) -> str:
    """Results under other options or another transformers are kept apart."""
    switches = [
        name for name in ("all_stages", "lora", "gradient_checkpointing", "stock_load") if getattr(options, name)
    ]
    config = Path(options.config).stem if options.config else None
    parts = [version("transformers"), version("deepspeed"), options.task, options.precision, config, *switches]
    return "-".join(filter(None, parts))


if __name__ == "__main__":
    sys.exit(main())
